"""What we write and open again, in the form of any release. No torch."""

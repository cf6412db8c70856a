"""Train on English documents, and predict German and Spanish ones.

The sentences are model-written and model-labelled. A document is a few sentences on one topic among many neutral ones.
The test documents use only sentences that training has not seen in any language.
"""

import random

import pandas as pd

from longdoc_fastai import ChunkedTextDataLoaders, longdoc_learner, set_seed

ARCH = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TRAIN = {
    "contract": [
        "The tenant shall pay the rent on the first day of each month.",
        "Either party may end this agreement with thirty days of written notice.",
        "The supplier is not liable for indirect damages.",
        "Any dispute shall be settled by arbitration.",
        "The licence may not be transferred to a third party.",
        "Confidential information must be returned when the term ends.",
    ],
    "clinic": [
        "The patient reports chest pain and shortness of breath.",
        "Blood pressure was high on admission.",
        "We started antibiotics for the infection.",
        "The scan shows no sign of a fracture.",
        "She has a history of diabetes and asthma.",
        "The wound is healing well after surgery.",
    ],
    "finance": [
        "Revenue rose by eight percent in the third quarter.",
        "The board proposes a higher dividend.",
        "Operating costs reduced our margin.",
        "Net debt fell thanks to strong cash flow.",
        "Earnings per share beat the forecast.",
        "Exchange rates weighed on sales abroad.",
    ],
    "neutral": [
        "This document has several pages.",
        "More details follow below.",
        "The meeting took place on a Tuesday.",
        "A copy was sent by post.",
        "See the next section.",
        "Nothing else was noted.",
    ],
}
LANGUAGES = ["English", "German", "Spanish"]
TEST = {
    "contract": [
        (
            "The buyer must pay a penalty for any breach.",
            "Der Käufer muss bei jedem Verstoß eine Strafe zahlen.",
            "El comprador deberá pagar una multa por cualquier incumplimiento.",
        ),
        (
            "Amendments are valid only if both sides sign them.",
            "Änderungen gelten nur, wenn beide Seiten sie unterzeichnen.",
            "Las modificaciones solo son válidas si ambas partes las firman.",
        ),
        (
            "The courts of the seller's country have jurisdiction.",
            "Zuständig sind die Gerichte im Land des Verkäufers.",
            "Son competentes los tribunales del país del vendedor.",
        ),
    ],
    "clinic": [
        (
            "He has had a fever and a cough for three days.",
            "Er hat seit drei Tagen Fieber und Husten.",
            "Tiene fiebre y tos desde hace tres días.",
        ),
        (
            "The dose of the painkiller was halved.",
            "Die Dosis des Schmerzmittels wurde halbiert.",
            "La dosis del analgésico se redujo a la mitad.",
        ),
        ("Kidney function is normal.", "Die Nierenfunktion ist normal.", "La función renal es normal."),
    ],
    "finance": [
        (
            "Profit before tax doubled last year.",
            "Der Gewinn vor Steuern hat sich im letzten Jahr verdoppelt.",
            "El beneficio antes de impuestos se duplicó el año pasado.",
        ),
        (
            "The company bought back its own stock.",
            "Das Unternehmen kaufte eigene Aktien zurück.",
            "La empresa recompró sus propias acciones.",
        ),
        (
            "Investors expect slower growth.",
            "Die Anleger erwarten ein langsameres Wachstum.",
            "Los inversores esperan un crecimiento más lento.",
        ),
    ],
    "neutral": [
        ("The list continues overleaf.", "Die Liste geht auf der Rückseite weiter.", "La lista continúa al dorso."),
        ("It was raining that morning.", "An jenem Morgen regnete es.", "Aquella mañana llovía."),
        ("Thank you for reading.", "Danke fürs Lesen.", "Gracias por leer."),
    ],
}


def documents(sentences: dict[str, list[str]], each: int) -> pd.DataFrame:
    rng, rows = random.Random(0), []
    for label in ["contract", "clinic", "finance"] * each:
        parts = rng.choices(sentences[label], k=3) + rng.choices(sentences["neutral"], k=rng.randint(15, 30))
        rows.append({"text": " ".join(rng.sample(parts, len(parts))), "label": label})
    return pd.DataFrame(rows)


set_seed(0)
dls = ChunkedTextDataLoaders.from_df(documents(TRAIN, 16), arch=ARCH, chunk_len=64, boundary="sentence", valid_pct=0)
learn = longdoc_learner(dls)
with learn.no_bar(), learn.no_logging():
    learn.fine_tune(3)
    for i, language in enumerate(LANGUAGES):
        test = documents({label: [versions[i] for versions in rows] for label, rows in TEST.items()}, 20)
        print(f"{language}: {(learn.predict_df(test).prediction == test.label).mean():.1%} of {len(test)}")

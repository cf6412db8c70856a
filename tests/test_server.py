"""`longdoc serve`, as a real process on 127.0.0.1."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import SAVED, words
from office import SCAN, write_docx, write_pdf
from playwright.sync_api import sync_playwright
from processes import free_port
from test_browser import CHROMIUM, MARKUP

from longdoc_fastai import Predictor

pytest.importorskip("fastapi")
httpx = pytest.importorskip("httpx")
EXPORT, TEXTS = SAVED / "onnx-1/export", ["w3 w4 . w1 red w2 . SECRET", "w1 blue w2 ."]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log, port = tmp_path_factory.mktemp("server") / "log", free_port()
    limits = ["--max-mb", "30", "--max-documents", "5", "--max-requests", "3", "--timeout", "6"]
    limits += ["--allow-host", "models.example"]
    command = [sys.executable, "-m", "longdoc_fastai.cli", "serve", EXPORT, "--port", str(port), *limits]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/health")
                    break
                time.sleep(0.1)
            listening = [
                one.laddr.ip for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"
            ]
            assert listening == ["127.0.0.1"], log.read_text()
            yield client
        finally:
            process.terminate()
    assert "POST /" in (logged := log.read_text()) and "SECRET" not in logged and "Traceback" not in logged


def test_texts_and_files_get_the_predictors_answers(server):
    predictor, options = Predictor(EXPORT), {"evidence": True, "review": 0.8}
    expected = predictor.predict_df(TEXTS, review=0.8)
    found = server.post("/predict", json={"texts": TEXTS} | options).json()
    pd.testing.assert_frame_equal(pd.DataFrame(found["answers"]), expected, check_dtype=False)
    assert [row["passage"] for row in found["evidence"]] == predictor.evidence_df(TEXTS).passage.tolist()

    paths = write_pdf("a.pdf", TEXTS[:1]), write_docx("b.docx", TEXTS[1:]), write_pdf("c.pdf", [SCAN])
    files = [("files", (f"../{path}", path.read_bytes())) for path in paths]
    found = server.post("/predict/files", files=files, data=options).json()
    table = pd.DataFrame(found["answers"])
    assert table.p_red[:2].tolist() == pytest.approx(expected.p_red.tolist()) and table.error[:2].isna().all()
    assert table.error[2].startswith("../c.pdf has no text") and found["evidence"][1]["document"] == "../b.docx"
    assert {"/health", "/predict", "/predict/files"} == set(server.get("/openapi.json").json()["paths"])
    assert server.get("/docs").status_code == 404 and server.get("/health").json()["limits"]["max_documents"] == 5
    assert "support at most" in server.post("/predict", json={"texts": [], "review": 0.999}).json()["warning"]


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_its_page_answers_a_text_and_a_file_and_needs_no_other_host(server):
    requests, address = [], str(server.base_url)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        page.fill("textarea", f"{TEXTS[0]} {'w3 w4 w5 . ' * 30} {MARKUP}")
        page.click("button")
        assert "w1 red w2" in page.inner_text("mark >> nth=-1") and MARKUP in page.inner_text("body")
        assert page.evaluate("window.ran") is None

        page.set_input_files("[type=file]", write_docx("b.docx", TEXTS[1:]))
        page.click("button")
        assert "w1 blue w2" in page.inner_text("mark >> nth=-1") and "b.docx" in page.inner_text("body")
        page.set_input_files("[type=file]", write_pdf("c.pdf", [SCAN]))
        page.click("button")
        assert page.inner_text("[role=alert]").startswith("c.pdf has no text")
    assert requests and all(url.startswith(address) for url in requests)


def test_the_examples_of_its_api_work(server):
    fields = server.get("/openapi.json").json()["components"]["schemas"]["Texts"]["properties"]
    example = {
        name: field["examples"][0] if "examples" in field else field["default"] for name, field in fields.items()
    }
    assert server.post("/predict", json=example).is_success


def test_bad_requests_are_refused_and_harm_no_other(server):
    def endless():
        yield from [b"SECRET" * 2**18] * 21

    refused = [
        (422, {"json": {"texts": "SECRET"}}),
        (422, {"json": {"texts": ["SECRET"], "reveiw": 0.9}}),
        (422, {"json": {"texts": ["SECRET"], "review": 95}}),
        (422, {"content": b'{"texts": ["SECRET', "headers": {"content-type": "application/json"}}),
        (413, {"json": {"texts": ["SECRET"] * 6}}),
        (413, {"content": endless(), "headers": {"content-type": "application/json"}}),
    ]
    for status, request in refused:
        response = server.post("/predict", **request)
        assert response.status_code == status and "SECRET" not in response.json()["detail"]
    surrogate = {
        "content": b'{"texts": ["red \\ud83d"], "evidence": true}',
        "headers": {"content-type": "application/json"},
    }
    assert server.post("/predict", **surrogate).json()["evidence"][0]["passage"] == "red \ud83d"


def test_json_in_a_code_page_is_refused_with_the_cause(server):
    body = '{"texts": ["café"]}'.encode("cp1252")
    response = server.post("/predict", content=body, headers={"content-type": "application/json"})
    assert response.status_code == 422 and "not UTF-8" in response.json()["detail"]


def test_an_unread_text_gets_an_error_and_no_label(server):
    empty, read = server.post("/predict", json={"texts": ["", "red"]}).json()["answers"]
    assert (empty["prediction"], read["error"]) == (None, None) and "is empty" in empty["error"]


def test_a_web_page_cannot_reach_it(server):
    own = f"localhost:{server.base_url.port}"
    cases = [
        (403, {"host": "pages.example"}),
        (403, {"host": "pages.example", "origin": "http://pages.example"}),
        (403, {"origin": "https://pages.example"}),
        (403, {"origin": "null"}),
        (200, {"host": own, "origin": f"http://{own}"}),
        (200, {"host": "Models.example"}),
    ]
    for status, headers in cases:
        assert server.post("/predict", json={"texts": TEXTS}, headers=headers).status_code == status
        assert server.get("/health", headers=headers).status_code == status


def test_clients_that_leave_give_their_slots_back(server):
    body = json.dumps({"texts": [words(1000) * 4000]}).encode()
    with ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(started_upload(server, len(body))).sendall(body)
        time.sleep(0.5)
        assert server.post("/predict", json={"texts": TEXTS}).status_code == 503
    time.sleep(1.5)  # their time limit is 6 s
    assert server.post("/predict", json={"texts": TEXTS}).is_success


def started_upload(server, n_bytes):
    connection = socket.create_connection(("127.0.0.1", server.base_url.port), timeout=60)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {n_bytes}"
    connection.sendall(f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    return connection


def test_size_queue_and_time_have_limits_and_a_huge_document_holds_up_no_other(server):
    with started_upload(server, 10**9) as large:
        assert b" 413 " in large.recv(99)
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.post, "/predict", json={"texts": [words(1000) * 7000]})
        with started_upload(server, 9) as stalled:
            time.sleep(1)
            assert all(server.post("/predict", json={"texts": TEXTS}).is_success for _ in range(3)) and not huge.done()
            with started_upload(server, 9):
                time.sleep(0.5)
                assert (
                    server.post("/predict", json={"texts": TEXTS}).status_code == 503
                    and server.get("/health").is_success
                )
            assert huge.result().status_code == 504 and b" 408 " in stalled.recv(99)
    assert server.post("/predict", json={"texts": TEXTS}).is_success and not list(Path().iterdir())

"""The service, on a loopback port of its own."""

import http.client
import json
import os
import queue
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import fidicl_jax as fi
from fidicl_jax.predict.predictor import Predictor

pytestmark = pytest.mark.filterwarnings("ignore::fidicl_jax.FidiclWarning")

VECTORS = [[1, 0.1], [0.9, 0.2], [0.1, 1], [0.2, 0.8]]
ROW = {"rows": [{"vector": [1, 0]}]}


def save(path, labels="aabb"):
    fi.FewShotClassifier("none", embedding_column="vector").fit(VECTORS, [*labels]).save(path)
    return path


@pytest.fixture
def saved(tmp_path):
    return save(tmp_path / "c.safetensors")


def call(port, path="/predict", body=None, **headers):
    data = json.dumps(body) if isinstance(body, dict) else body
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, text if path == "/metrics" else json.loads(text), response.headers


def metric(port, name, **labels):
    families = text_string_to_metric_families(call(port, "/metrics")[1])
    samples = (s for family in families for s in family.samples if s.name == f"fidicl_{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def port_of(url):
    assert url.startswith("http://127.0.0.1:")
    return int(url.rpartition(":")[2])


@contextmanager
def serving(path, **options):
    urls, stop = queue.SimpleQueue(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(fi.serve, path, port=0, on_ready=urls.put, stop=stop, **options)
        try:
            wait_until(lambda: not urls.empty() or (job.done() and job.result()))
            yield port_of(urls.get())
        finally:
            stop.set()
        job.result()


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, predictions wait. It lists the batches' sizes."""
    gate, predict = threading.Event(), Predictor.predict
    gate.sizes = []

    def gated(self, items, *arguments, **options):
        gate.sizes.append(len(items))
        assert gate.wait(60)
        return predict(self, items, *arguments, **options)

    monkeypatch.setattr(Predictor, "predict", gated)
    yield gate
    gate.set()


def test_it_answers_as_the_classifier_does_and_one_bad_row_fails_alone(tmp_path, tiny_folder):
    template = "{{ subject }} {{ 1 // count }}"
    rows = [{"subject": f"text {n}", "count": n} for n in range(1, 9)]
    classifier = fi.FewShotClassifier(tiny_folder, template=template, max_tokens=16, threshold=0.5)
    classifier.fit(rows[:6], [1, 2, 3] * 2).save(tmp_path / "c.safetensors")
    asked = [*rows, {"subject": "", "count": None}]
    with serving(tmp_path / "c.safetensors") as port, ThreadPoolExecutor(10) as pool:
        bodies = [{"rows": [row]} for row in (*asked, {"subject": "x", "count": 0})]
        *answers, bad = pool.map(lambda body: call(port, body=body), bodies)
        missing = call(port, body={"texts": ["no columns"]})
    assert (bad[0], missing[0]) == (422, 422)
    assert "zero" in bad[1]["detail"] and "which the prompt reads" in missing[1]["detail"]
    found = [body["predictions"][0] for _, body, _ in answers]
    odds = [list(one.pop("probabilities").values()) for one in found[:-1]]
    np.testing.assert_allclose(odds, classifier.predict_proba(rows), atol=1e-4)
    assert found[-1].pop("probabilities") is None
    assert found == [pytest.approx(one, abs=1e-4) for one in classifier.decide(asked)]


def test_bad_bodies_get_their_cause(saved):
    cases = [
        (b'{"rows": [', 400, "Invalid JSON"),
        (b"\xff\xfe", 400, "Invalid JSON"),
        (b'{"rows": [{"a": ' + b"[" * 400, 400, "Invalid JSON"),
        (b"[]", 422, "the body"),
        ({}, 422, "either"),
        ({"texts": [], "rows": []}, 422, "either"),
        ({"text": "one"}, 422, "'text'"),
        ({"texts": "one"}, 422, "'texts'"),
        ({"texts": [["nested"]]}, 422, "'texts.0'"),
        ({"rows": [{"text": "a"}]}, 422, "row 1 has no 'vector'"),
        ({"rows": [{"vector": [1, 2, 3]}]}, 422, "3 numbers"),
        ({"rows": ROW["rows"] * 4}, 413, "limit of 3"),
        (b" " * 1001, 413, "1,000 bytes"),
        (iter([b" " * 600] * 2), 413, "1,000 bytes"),  # in chunks, with no length
    ]
    with serving(saved, max_rows=3, max_bytes=1000) as port:
        for body, status, cause in cases:
            found = call(port, body=body)
            assert found[0] == status and cause in found[1]["detail"], (body, found)
        assert call(port, body={"rows": []})[:2] == (200, {"predictions": []})
        assert call(port, body=b"\xef\xbb\xbf" + json.dumps(ROW).encode())[0] == 200
        assert metric(port, "requests_total", status="413") == 3
        assert metric(port, "requests_in_flight") == 0
        described = call(port, "/openapi.json")[1]["paths"]["/predict"]["post"]
    assert (
        "texts" in described["requestBody"]["content"]["application/json"]["schema"]["properties"]
    )


def test_a_token_guards_predictions_and_metrics(saved):
    with serving(saved, token="secret") as port:
        for wrong in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
            assert call(port, body=ROW, **wrong)[0] == call(port, "/metrics", **wrong)[0] == 401
        assert call(port, body=ROW, Authorization="Bearer secret")[0] == 200
        assert call(port, "/health")[0] == 200


def test_waiting_requests_share_a_batch_and_a_full_queue_is_refused(saved, gate):
    with serving(saved, max_queue=6) as port, ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(call, port, body=ROW)]
        wait_until(lambda: gate.sizes)
        jobs += [pool.submit(call, port, body=ROW) for _ in range(5)]
        wait_until(lambda: metric(port, "requests_in_flight") == 6)
        status, _, headers = call(port, body=ROW)
        gate.set()
        assert (status, headers["Retry-After"]) == (503, "1")
        assert [job.result()[0] for job in jobs] == [200] * 6
    assert sum(gate.sizes) == 6 and max(gate.sizes) > 1


def test_health_waits_for_the_warm_up(saved, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(fi.InputError, match=f"cannot listen on port {port}"):
            fi.serve(saved, port=port)
    statuses, stop = [], threading.Event()

    def look(*_):
        statuses.append((call(port, "/health")[0], call(port, body=ROW)[0]))

    monkeypatch.setattr(Predictor, "warmup", look)
    fi.serve(saved, port=port, stop=stop, on_ready=lambda _: (look(), stop.set()))
    assert statuses == [(503, 503), (200, 200)]


def test_reloading_drops_no_request_and_survives_a_damaged_file(saved):
    seen, done = [], threading.Event()

    def client(port):
        while not done.is_set():
            status, body, _ = call(port, body=ROW)
            seen.append((status, body["predictions"][0]["label"]))

    with serving(saved) as port, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, port) for _ in range(4)]
        try:
            wait_until(lambda: seen)
            saved.write_bytes(saved.read_bytes()[:100])
            wait_until(lambda: metric(port, "loads_total", result="failed"))
            saved.unlink()
            assert call(port, body=ROW)[1]["predictions"][0]["label"] == "a"
            save(saved, "ccdd")
            wait_until(lambda: seen[-1][1] == "c")
        finally:
            done.set()
        assert [job.result() for job in clients] == [None] * 4
    assert set(seen) == {(200, "a"), (200, "c")}


def test_sigterm_lets_requests_in_flight_finish(saved, gate):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread takes signals")
    jobs, before = [], signal.getsignal(signal.SIGTERM)

    def is_refusing(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    def interrupt(port):
        wait_until(lambda: gate.sizes and len(jobs) == 2)
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: is_refusing(port))
        gate.set()

    def start(url):
        jobs.append(pool.submit(call, port_of(url), body=ROW))
        jobs.append(pool.submit(interrupt, port_of(url)))

    with ThreadPoolExecutor(2) as pool:
        fi.serve(saved, port=0, on_ready=start)
    assert (jobs[0].result()[0], jobs[1].result()) == (200, None)
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"token": ""}, "token"), ({"host": ""}, "host"), ({"max_rows": 0}, "max_rows")],
)
def test_bad_arguments_are_refused(saved, options, cause):
    with pytest.raises(fi.InputError, match=cause):
        fi.serve(saved, port=0, **options)

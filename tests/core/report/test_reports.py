"""The verdict, `abreast report`, the page, and the files for other tools."""

import html
import json
import re
import shutil
import signal
from contextlib import closing
from itertools import pairwise

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench import processes
from bench.background import wait_for
from harness import ROOT, Abreast, architecture, random
from jobs import BASE, FIRST, MODEL, SECOND, X, Y, kinds

NAME = "<img src=x onerror=document.title='taken'>"


def report(abreast, folder, *arguments, status=0):
    job = abreast.spawn([abreast.program, "report", folder, *arguments])
    return job.finish(status) or job.stderr


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    model = json.loads(json.dumps(MODEL).replace('"head"', json.dumps(NAME)))
    with closing(Abreast(tmp_path_factory.mktemp("finished"), "cpu")) as abreast:
        return abreast.train(model, X, Y, workers=2, trace=True, **BASE)


@pytest.mark.parametrize(
    ("fault", "bottleneck", "words"),
    [
        ("at=input", "input", "waited for input"),
        ("worker=1 at=compute", "slow_device", "holds the others up"),
    ],
)
def test_the_verdict_finds_what_really_held_a_run_back(faulty, fault, bottleneck, words):
    faulty.arm(f"{fault} times=10000 do=sleep:0.02")
    run = faulty.train(MODEL, X, Y, workers=2, epochs=2)
    verdict = run.report["verdict"]
    assert verdict["bottleneck"] == bottleneck
    assert bottleneck == "input" or (verdict["device"], verdict["speed_up"] < 1) == (SECOND, True)
    assert words in run.stdout
    assert re.search(r"verdict: .* \(estimated\)\n.*\n  what would help most: .*\n$", run.stdout)


def test_a_pipeline_with_one_micro_batch_is_all_bubble(abreast):
    layers = [
        ("Dense", {"units": units, "name": f"d{i}"})
        for i, units in enumerate([256, 256, 256, 256, 1])
    ]
    place = [f"d0..d1={FIRST}", f"d2..d4={SECOND}"]
    run = abreast.train(
        architecture((256,), *layers),
        random(4096, 256),
        random(4096),
        workers=2,
        shares=None,
        place=place,
        micro_batches=1,
        batch_size=4096,
        epochs=10,
    )
    assert run.report["verdict"]["bottleneck"] == "pipeline_bubble"


def test_an_idle_device_is_reported_while_the_run_goes_on(faulty):
    faulty.arm("worker=1 at=compute times=100000 do=sleep:0.2")
    job = faulty.start(MODEL, X, Y, workers=2, epochs=1000)
    job.await_line(f"^warning: {FIRST}.*: it is idle .* waiting for the other devices")
    running = json.loads(report(faulty, job.out, "--json"))
    assert (running["status"], running["verdict"]["bottleneck"]) == ("running", "slow_device")
    wait_for((job.out / "tensorboard").exists)

    job.signal_all(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    assert re.match("status: failed\n.*the run was killed", report(faulty, job.out), re.DOTALL)


def test_a_failed_run(faulty):
    faulty.arm("worker=1 at=compute after=200 do=kill")
    run = faulty.train(MODEL, X, Y, workers=2, epochs=50, max_restarts=0, status=4)
    (error,) = kinds(run, "error")
    assert error["message"] in report(faulty, run.out)
    assert "It failed:" in (run.out / "report.html").read_text()


def test_a_finished_run_and_its_baseline(abreast, finished):
    assert finished.stdout in report(abreast, finished.out)
    assert json.loads(report(abreast, finished.out, "--json")) == finished.report
    assert not (finished.out / "progress.json").exists()
    alone = abreast.train(MODEL, X, Y, **BASE)
    verdict = json.loads(report(abreast, finished.out, "--json", "--baseline", alone.out))[
        "verdict"
    ]
    ratio = finished.report["samples_per_second"] / alone.report["samples_per_second"]
    assert (verdict["speed_up"], verdict["measured"]) == (pytest.approx(ratio), True)
    assert "on one device" in report(abreast, alone.out, "--baseline", finished.out, status=2)
    assert "holds no run" in report(abreast, abreast.folder, status=2)


def test_the_stored_report_opens(abreast):
    shutil.copy(ROOT / "tests/fixtures/report-1.json", abreast.folder / "report.json")
    assert "verdict: " in report(abreast, abreast.folder)


def test_tensorboard_reads_the_events(finished):
    events = EventAccumulator(str(finished.out / "tensorboard")).Reload()
    history = finished.report["history"]
    assert set(events.Tags()["scalars"]) == history[0].keys() - {"epoch"}
    for name in events.Tags()["scalars"]:
        read = {point.step: point.value for point in events.Scalars(name)}
        assert read == pytest.approx({row["epoch"]: row[name] for row in history})


def test_the_trace_has_each_devices_layers_and_collectives(finished):
    events = json.loads((finished.out / "trace.json").read_text())["traceEvents"]
    for process in (1, 2):
        spans = [event for event in events if (event["ph"], event["pid"]) == ("X", process)]
        assert {span["cat"] for span in spans} == {"compute", "wait", "input"}
        assert "gru" in {span["name"] for span in spans}
        assert {span["args"]["step"] for span in spans} >= set(range(2, 11))
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))


PROBE = """<script>
const small = [...document.querySelectorAll("td, th, p, text")]
    .map(e => e.textContent ? e.getBoundingClientRect().height : 0).filter(h => h > 0 && h < 7);
document.body.textContent = JSON.stringify({
    title: document.title, text: document.body.innerText, small: small.length,
    overflow: document.documentElement.scrollWidth > window.innerWidth,
    foreign: document.querySelectorAll("img, link, script, [src], [href]").length - 1,
    rows: document.querySelectorAll("#devices .bar").length / 2,
    drawn: ["curves", "timeline", "links"].map(id => !!document.querySelector(`#${id} svg`))});
</script>"""  # fmt: skip


@pytest.mark.skipif(not shutil.which("chromium-headless-shell"), reason="needs Chromium")
@pytest.mark.parametrize("count", [2, 64])
def test_the_page_in_a_browser(abreast, finished, count):
    stored = finished.report
    stored["devices"] = [
        stored["devices"][i % 2] | {"id": i, "name": f"gpu:{i % 8}", "host": f"node-{i // 8}"}
        for i in range(count)
    ]
    stored["links"] = [
        {
            "from": a,
            "to": b,
            "latency_seconds": 1e-5,
            "bytes_per_second": 1e9 + 9e9 * (a // 8 == b // 8),
        }
        for b in range(count)
        for a in range(b)
    ]
    stored["events"] = [{"kind": "fault", "device": NAME, "step": 3, "message": NAME}]
    stored["history"] = [row | {NAME: 1} for row in stored["history"]]
    (abreast.folder / "report.json").write_text(json.dumps(stored))
    report(abreast, abreast.folder)

    page = (abreast.folder / "report.html").read_text()
    assert "default-src 'none'" in page
    # Without its policy, so that the probe runs, as would anything that had slipped in.
    (probed := abreast.path(".html")).write_text(re.sub("<meta http-equiv[^>]*>", "", page) + PROBE)
    browser = [
        "chromium-headless-shell",
        "--no-sandbox",
        "--window-size=1200,900",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={abreast.path()}",
        "--dump-dom",
        probed.as_uri(),
    ]
    shown = processes.run(browser, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", shown, re.DOTALL)[1]))
    assert (seen["foreign"], seen["small"], seen["overflow"]) == (0, 0, False)
    assert (seen["rows"], seen["drawn"]) == (count, [True] * 3)
    assert seen["title"] != "taken"
    assert seen["text"].count(NAME) >= 3
    assert "best single device" in seen["text"]

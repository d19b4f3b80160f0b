import os
import subprocess
import sys
import threading

import pytest
from toy_engines import linear, norm_linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab import env, logs
from forklab.measure.worker import Worker

log = logs.logger("test")


class Sink:
    def __init__(self):
        self.messages, self.threads = [], set()


def collect(sink, severity, message):
    sink.messages.append((severity, message))
    sink.threads.add(threading.current_thread())


@pytest.fixture(autouse=True)
def quiet_afterwards(monkeypatch):
    monkeypatch.setenv("FORKLAB_LOG_FILE", os.devnull)
    fl.set_log_level("info")
    yield
    for each in list(logs._subscriptions.values()):
        fl.set_log_callback(each.callback, "off", handle=each.user_handle)
    fl.set_log_level("off")


def say_everything():
    for write in (log.info, log.warning, log.error, log.critical):
        write("said")


def test_the_variable_sets_the_level_and_the_default_is_off():
    script = "import forklab as fl; print(fl.get_log_level())"
    for value, level, complaint in (("", "off", ""), ("WARN", "warn", ""), ("loud", "off", "the levels are")):
        variables = os.environ | {"FORKLAB_LOG_LEVEL": value}
        done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, check=True)
        assert done.stdout.decode().strip() == level and complaint in done.stderr.decode()


@pytest.mark.parametrize(
    ("level", "count"), [("info", 4), ("warn", 3), ("error", 2), ("fatal", 1), ("off", 0)]
)
def test_a_level_includes_those_above_it_and_goes_to_stderr(level, count, monkeypatch, capsys):
    monkeypatch.delenv("FORKLAB_LOG_FILE")
    fl.set_log_level(level)
    say_everything()
    assert fl.get_log_level() == level and capsys.readouterr().err.count("forklab.test: said") == count


def test_the_file_is_appended_to_and_a_bad_one_loses_nothing(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "log.txt").write_text("earlier\n")
    monkeypatch.setenv("FORKLAB_LOG_FILE", str(path))
    log.info("later")
    assert path.read_text().startswith("earlier\n") and "later" in path.read_text()
    assert not capsys.readouterr().err
    monkeypatch.setenv("FORKLAB_LOG_FILE", str(tmp_path))
    log.info("kept")
    assert "kept (not written to FORKLAB_LOG_FILE" in capsys.readouterr().err


def test_callbacks_are_keyed_by_callback_and_handle_and_obey_both_levels():
    first, second = Sink(), Sink()
    fl.set_log_callback(collect, "info", handle=first, synchronous=True)
    fl.set_log_callback(collect, "info", handle=second, synchronous=True)
    fl.set_log_callback(collect, "fatal", handle=second)  # an update of both level and mode
    fl.set_log_level("warn")
    say_everything()
    logs.flush()
    assert [severity for severity, _ in first.messages] == ["warn", "error", "fatal"]
    assert second.messages == [("fatal", "said")]
    assert first.threads == {threading.current_thread()} != second.threads
    with pytest.raises(fl.ForklabError, match="callable"):
        fl.set_log_callback(None)


def test_a_full_queue_blocks_and_removal_abandons_what_is_pending():
    entered, release, calls = threading.Event(), threading.Event(), []

    def slow(handle, severity, message):
        entered.set()
        release.wait()
        calls.append(message)

    fl.set_log_callback(slow)
    log.info("first")
    entered.wait()
    for _ in range(logs.QUEUE_LENGTH):
        log.info("queued")
    writer = threading.Thread(target=log.info, args=("one too many",))
    remover = threading.Thread(target=fl.set_log_callback, args=(slow, "off"))
    try:
        for thread in (writer, remover):  # the removal waits for the call in progress
            thread.start()
            thread.join(0.2)
            assert thread.is_alive()
    finally:
        release.set()
    for thread in (writer, remover):
        thread.join()
    log.info("after")
    logs.flush()
    assert logs.QUEUE_LENGTH == 8192 and calls == ["first"]


@pytest.mark.parametrize("synchronous", [True, False])
def test_a_callback_may_log_raise_or_remove_itself(synchronous):
    calls = []

    def unruly(handle, severity, message):
        calls.append(message)
        log.info("from the callback")
        if message == "last":
            fl.set_log_callback(unruly, "off")
        raise RuntimeError

    fl.set_log_callback(unruly, synchronous=synchronous)
    for message in ("first", "last", "too late"):
        log.info(message)
    logs.flush()
    assert calls == ["first", "last"]


def test_a_workers_messages_arrive():
    fl.set_log_callback(collect, handle=(sink := Sink()), synchronous=True)
    worker = Worker()
    worker.call(logs.warn, "from afar")
    worker.close()
    assert sink.messages == [("warn", "worker: from afar")]


@pytest.mark.usefixtures("toys")
def test_a_compile_logs_its_pick_and_dumps_each_graph_once(tmp_path, monkeypatch):
    fl.set_log_callback(collect, handle=(sink := Sink()), synchronous=True)
    fl.compile(linear(), "sm_89")
    assert "k_linear on sm_89: " in sink.messages[-1][1] and "TILE=f2x8" in sink.messages[-1][1]
    fl.set_log_level("off")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORKLAB_LOG_GRAPH_DIR", "new/graphs")
    for graph in (linear(), linear(), norm_linear()):
        fl.compile(graph, "sm_89")
    dumps = {path.name: fl.load_graph(path).key for path in (tmp_path / "new" / "graphs").iterdir()}
    assert dumps == {f"graph_{each.key}.json": each.key for each in (linear(), norm_linear())}


def test_the_test_seed(monkeypatch):
    def seed_of(text):
        monkeypatch.setenv("FORKLAB_GLOBAL_TEST_SEED", text)
        return env.global_test_seed()

    assert (seed_of(""), seed_of("42")) == (1, 42) and len({seed_of("Random") for _ in range(4)}) > 1
    with pytest.raises(fl.ForklabError, match="whole number"):
        seed_of("4.2")

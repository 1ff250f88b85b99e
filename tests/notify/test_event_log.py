"""What the log leaves out."""

from structlog.testing import capture_logs

from engine_supervisor.core import events as e
from engine_supervisor.core.events.gpu import GpuXid
from engine_supervisor.notify.event_log import EventLog
from tests.core.story import WORKER, Story


def logged(*timed_events):
    story = Story()
    with capture_logs() as lines:
        log = EventLog(story.state)
        for event in timed_events:
            story.now = event.t
            story.tell(event)
            log(event)
    return lines


def test_a_phase_that_repeats_in_start_up_is_logged_a_few_times_and_when_it_is_slow():
    events = []
    for graph in range(2, 400):
        events.append(e.PhaseBegan(pid=WORKER, phase="graph_capture", span=graph, t=graph * 10))
        events.append(e.PhaseEnded(pid=WORKER, span=graph, t=graph * 10 + (5 if graph == 300 else 0.1)))
    events.append(e.PhaseBegan(pid=WORKER, phase="warmup", span=400, t=4000))
    lines = [(line["phase"], line.get("seconds")) for line in logged(*events)]
    brief = [("graph_capture", None), ("graph_capture", 0.1)]
    assert lines == [*brief * 3, ("graph_capture", 5), ("warmup", None)]


def test_an_xid_from_the_kernel_and_from_nvml_is_logged_once():
    lines = logged(GpuXid("GPU-a", 31, "pid=5", t=1), GpuXid("GPU-a", 31, t=1.1), GpuXid("GPU-b", 31, t=1.2))
    assert [(line["gpu"], "pid=5" in line["problem"]) for line in lines] == [
        ("GPU-a", True),
        ("GPU-b", False),
    ]

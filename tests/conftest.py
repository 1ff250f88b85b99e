import pytest

from .harness import Supervised


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skip is a failure, unless it is for a GPU")


def _refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"may not skip here: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _refuse_skip(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)


@pytest.fixture
def supervise(tmp_path):
    """Starts `supervise run` with the given arguments, and ends whatever the test leaves of it."""
    started = []

    def start(*arguments, **options):
        folder = options.pop("folder", None) or tmp_path / f"supervisor-{len(started)}"
        started.append(Supervised(folder, *arguments, **options))
        return started[-1]

    yield start
    for run in started:
        run.close()
        print(run.output[-20_000:])  # Shown if the test failed.

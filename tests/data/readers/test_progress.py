import sys

import pytest

from finetune.data.readers import progress


@pytest.mark.parametrize("is_terminal, delay, is_shown", [(True, 0, True), (True, 60, False), (False, 0, False)])
def test_bar_is_shown_only_for_long_read_on_terminal(monkeypatch, capsys, is_terminal, delay, is_shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", delay)
    assert list(progress.track_rows(range(1001), "reading [a].csv", 1001)) == list(range(1001))
    output = capsys.readouterr()
    assert ("reading [a].csv" in output.err and "1,001 rows" in output.err) == is_shown
    assert not output.out

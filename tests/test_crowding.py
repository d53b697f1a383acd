"""Sharing the cores with other processes, and a container's quota."""

import itertools
import threading

import pytest
import torch

from protect.encoders import crowding, hardware


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_a_quota_is_kept_for_the_work_and_no_longer(two_threads, tmp_path, monkeypatch):
    (quota := tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.setattr(hardware, "CPU_QUOTA", quota)
    with crowding.sharing_cores():
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(("waits", "teams"), [([0, 0, 0], 0), ([0, 1, 1, 1, 0, 0, 1, 1], 2)])
def test_an_idle_team_is_held_for_each_spell_of_waiting(monkeypatch, waits, teams):
    totals, holders, seen_all = itertools.accumulate(waits), [], threading.Event()

    def seconds_waited():
        total = next(totals, None)
        if total is None:
            seen_all.set()
        return sum(waits) if total is None else total

    monkeypatch.setattr(crowding, "LOOK_SECONDS", 0.001)
    monkeypatch.setattr(crowding, "_seconds_waited", seconds_waited)
    monkeypatch.setattr(torch, "ones", lambda _: holders.append(threading.current_thread()))
    with crowding.sharing_cores():
        assert seen_all.wait(60)
    assert len(holders) == teams
    assert not any(holder.is_alive() for holder in holders)

import itertools
import os
import signal
import time

import pytest
from simulator import simulate

import colofunc as cf


def steps_until_stopped(interrupt, **options):
    with cf.stop_signal(**options) as should_stop:
        for step in range(2000):
            if step == 3:
                interrupt()
            if should_stop():
                assert should_stop()
                return step
            time.sleep(0.002)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_one_process_stops_at_once_and_gets_its_handlers_back(number):
    before = signal.getsignal(number)
    assert steps_until_stopped(lambda: signal.raise_signal(number)) == 3
    assert signal.getsignal(number) is before


def test_only_a_second_ctrl_c_ends_the_block():
    with cf.stop_signal():
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_one_ranks_time_limit_stops_all_and_no_limit_stops_none():
    def work(mesh):
        with cf.stop_signal(seconds=3600) as should_stop:
            assert not any(should_stop() for _ in range(3))
        return steps_until_stopped(lambda: None, seconds=0 if cf.rank() == 2 else None)

    assert simulate({"dp": 3}, work) == [1] * 3


def test_a_signal_to_one_rank_or_to_the_launcher_stops_all_at_the_same_step():
    def work(launcher):
        own = [steps_until_stopped(lambda n=n: cf.rank() == 1 and signal.raise_signal(n)) for n in numbers]
        return own, steps_until_stopped(lambda: cf.rank() == 0 and os.kill(launcher, signal.SIGTERM))

    numbers = signal.SIGTERM, signal.SIGINT
    first, *others = cf.launch(work, 3, os.getpid())
    assert others == [first] * 2 and first[0] == [4, 4] and first[1] >= 4


@pytest.mark.parametrize("listening", [True, False])
def test_ctrl_c_ends_the_launcher_unless_it_is_the_first_and_ranks_listen(listening, tmp_path):
    def work(launcher):
        if listening:
            with cf.stop_signal() as should_stop:
                os.kill(launcher, signal.SIGINT)
                next(_ for _ in itertools.count() if should_stop())
                (tmp_path / "stopped").touch()
                os.kill(launcher, signal.SIGINT)
                time.sleep(60)
        os.kill(launcher, signal.SIGINT)
        time.sleep(60)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cf.launch(work, 1, os.getpid())
    finally:
        signal.signal(signal.SIGINT, before)
    assert (tmp_path / "stopped").exists() == listening


@pytest.mark.parametrize("seconds", [-1, "1h", True, float("nan")])
def test_a_bad_limit_is_refused(seconds):
    with pytest.raises(cf.Error, match="seconds"), cf.stop_signal(seconds=seconds):
        pass

"""Inductor's pool of processes ends before a trial is timed."""

import signal

from torch._inductor import async_compile, config

from sweep.trial.stopwatch import end_compile_workers


def test_a_pool_that_does_not_answer_is_not_waited_for(capfd):
    with config.patch(compile_threads=2):
        pool = async_compile.AsyncCompile.process_pool()
    pool.process.send_signal(signal.SIGSTOP)  # as deaf as while it imports torch
    end_compile_workers()
    assert pool.process.poll() == -signal.SIGKILL
    assert not capfd.readouterr().err

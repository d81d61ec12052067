"""Faults with names that a profile must find. Each runs until a file appears, or for a while."""

import ctypes
import os
import time

_leaked = []


def planted_hot_function(rounds=20_000, cpu_s=0.0):
    """It reads the clock itself: a busy kernel switches threads at that call, so samples gather there."""
    total, end_s = 0, cpu_s and time.thread_time() + cpu_s
    while True:
        for number in range(rounds):
            total += number * number
        if not end_s or time.thread_time() >= end_s:
            return total


def planted_leak():
    _leaked.append(bytearray(64 * 1024))


def planted_spike():
    block = bytearray(32 << 20)
    time.sleep(0.01)
    return len(block)


def planted_hang(fifo):
    """Blocks in C without releasing the GIL, until the named pipe is opened for writing."""
    os.close(ctypes.PyDLL(None).open(os.fsencode(fifo), os.O_RDONLY))


def burn(stop_file):
    while not os.path.exists(stop_file):
        planted_hot_function()


def leak(stop_file):
    while not os.path.exists(stop_file):
        planted_leak()
        planted_spike()
        time.sleep(0.1)


def hang(fifo):
    planted_hang(fifo)


def rest(stop_file):
    with open(stop_file):  # a named pipe: this waits without waking
        pass


def burn_for(cpu_s):
    planted_hot_function(2_000, float(cpu_s))


def burn_between_system_calls(calls):
    for _ in range(int(calls)):
        planted_hot_function(40_000)
        os.path.exists("/")


def nap(duration_s):
    time.sleep(float(duration_s))


def leak_once(_):
    planted_spike()
    for _ in range(16):
        planted_leak()

"""The host always has VERIFY_AVAILABLE_BYTES of memory available, whatever other processes take and give back."""

import os

import psutil


def _virtual_memory(measure=psutil.virtual_memory):
    return measure()._replace(available=int(os.environ["VERIFY_AVAILABLE_BYTES"]))


psutil.virtual_memory = _virtual_memory

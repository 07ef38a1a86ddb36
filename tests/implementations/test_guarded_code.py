import contextlib
import random
import signal
import sys
import time
import warnings

import numpy as np
import pytest
import torch

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.running.guard import guarded


def state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return generators, torch.get_default_dtype(), torch.empty(0).device, torch.is_grad_enabled(), list(sys.argv)


@pytest.mark.filterwarnings("error")
def test_an_unruly_model_leaves_no_mark(capsys):
    before = state()
    with guarded(Settings(), "the forward pass"):
        assert len(sys.argv) == 1
        print("noise")
        warnings.warn("noise", stacklevel=1)
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
        sys.argv.append("--more")
    assert state() == before
    assert capsys.readouterr() == ("", "")


def test_the_time_limit_gets_past_handlers_and_nested_guards():
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(VitspecError, match=r"Waiting did not end .* 0\.1 s.*--vit-time-limit SECONDS"):  # noqa: SIM117
        with guarded(Settings(time_limit=0.1), "waiting"):
            with guarded(Settings(), "something quick"):
                pass
            while True:
                with contextlib.suppress(Exception):
                    time.sleep(1)
    assert signal.getsignal(signal.SIGALRM) == handler


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="the model's own"), guarded(Settings(), "the forward pass"):
        raise RuntimeError("the model's own")

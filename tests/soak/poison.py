"""The soak's way into the driver, which imports it for `reward.function`.

While a file names one of a sample's arrays, that array holds a NaN.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

from longtrail.train import grpo


def reward(trajectory):
    return trajectory.reward


def _spoilt_samples(*arguments, sound=grpo.training_samples):
    samples = sound(*arguments)
    with suppress(FileNotFoundError):
        name = Path(os.environ["SOAK_POISON"]).read_text()
        for sample in samples[:1] * bool(name):
            getattr(sample, name)[0] = math.nan
    return samples


grpo.training_samples = _spoilt_samples

"""The former home of `StepTime`."""

from mrc.pricing.step_time import StepTime as StepTime

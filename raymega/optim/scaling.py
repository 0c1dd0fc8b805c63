"""Dynamic loss scaling for fp16, by Megatron's rule."""

from dataclasses import dataclass

from raymega.config.schema import LossScaleConfig


@dataclass(frozen=True)
class LossScale:
    value: float
    clean_steps: int  # in a row
    patience: int  # overflows left before they start to halve the scale

    @classmethod
    def initial(cls, config: LossScaleConfig) -> "LossScale":
        return cls(float(config.initial), 0, config.hysteresis)

    def after(self, overflowed: bool, config: LossScaleConfig) -> "LossScale":
        if overflowed:
            value = max(self.value / 2, config.minimum) if self.patience <= 1 else self.value
            return LossScale(value, 0, max(0, self.patience - 1))
        if self.clean_steps + 1 >= config.window:
            return LossScale(self.value * 2, 0, config.hysteresis)
        return LossScale(self.value, self.clean_steps + 1, self.patience)

"""What is known of the machine and the program when an op is planned."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    platform: str = "other"  # Or "cpu" or "gpu".
    one_device: bool = False
    exporting: bool = False

    @property
    def is_one_cpu(self) -> bool:
        """Only then is the batch a known number and unsharded, and may layouts be pinned."""
        return self.platform == "cpu" and self.one_device and not self.exporting


UNKNOWN_TARGET = Target()  # For code that is traced before the platform is known.

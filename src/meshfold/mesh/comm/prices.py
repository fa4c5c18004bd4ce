"""What the planner takes things to cost, as the bytes that the link could carry in that time."""

from typing import NamedTuple

# An H100. These are assumed, not measured.
MEMORY_BYTES_A_SECOND, LAUNCH_SECONDS, FLOPS_A_SECOND = 2.8e12, 4e-6, 5e14
NVLINK_BYTES_A_SECOND, NVLINK_SECONDS = 3.6e11, 15e-6
ACCELERATORS_ON_A_HOST = 8


class Prices(NamedTuple):
    collective: int
    launch: int = 0  # on the host, local work hardly counts beside the link
    memory_byte: float = 0
    flops_a_byte: float = 200  # of a matrix product

    @property
    def is_accelerator(self) -> bool:
        return self.launch > 0

    def of_work(self, launches: int, memory_bytes: float) -> int:
        return launches * self.launch + round(memory_bytes * self.memory_byte)

    def of_move(self, received: int) -> int:
        """A copy packs what leaves, and another joins what arrives."""
        return self.collective + received + self.of_work(2, 4 * received)


def _between_accelerators(bytes_a_second: float, latency: float) -> Prices:
    collective, launch = (round(seconds * bytes_a_second) for seconds in (latency, LAUNCH_SECONDS))
    return Prices(collective, launch, bytes_a_second / MEMORY_BYTES_A_SECOND, FLOPS_A_SECOND / bytes_a_second)


HOST = Prices(1 << 18)
WITHIN_A_HOST = _between_accelerators(NVLINK_BYTES_A_SECOND, NVLINK_SECONDS)
BETWEEN_HOSTS = _between_accelerators(5e10, 30e-6)

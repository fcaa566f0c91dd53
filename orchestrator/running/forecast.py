"""What a fan-out's children expect to spend. It only orders their requests: it is never shown, held or booked."""

from dataclasses import dataclass

# A run is taken to be a fifth of the way through, unless the siblings that have finished say that it is further.
_REST_PER_SPENT = 4


@dataclass(slots=True)
class Forecast:
    dearest_microusd: int = 0

    def learn(self, whole_run_microusd: int) -> None:
        self.dearest_microusd = max(self.dearest_microusd, whole_run_microusd)

    def rest_microusd(self, spent_microusd: int) -> int:
        guess = _REST_PER_SPENT * spent_microusd
        return min(guess, self.dearest_microusd - spent_microusd) if spent_microusd < self.dearest_microusd else guess

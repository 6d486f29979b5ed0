"""One data-parallel rank: the requests that it holds, and the steps of its scheduler."""

import numpy as np

from simulation.core import costs
from simulation.core.batch import Batch
from simulation.core.convoy import Convoy
from simulation.core.drafting import Text
from simulation.core.front_end import FrontEnd
from simulation.core.ledger import Ledger
from simulation.core.request_queue import RequestQueue
from simulation.core.settings import Settings
from simulation.core.step_recorder import StepRecorder
from simulation.core.step_timer import StepTimer
from simulation.core.structs import Struct, inlined


class Rank(Struct):
    """Without data parallelism a replica has one."""

    number: int  # its step log's, in the result
    ledger: Ledger
    recorder: StepRecorder
    front_end: FrontEnd
    convoy: Convoy
    batches: list[Batch]  # a ring, as long as the steps that may be in flight
    unfinished: int
    num_waiting: int  # of those, after its last step was scheduled
    unlogged_preemptions: int
    # In a prefill or decode pool, or with a cache on the CPU:
    transfers: RequestQueue  # whose caches are on its link, the first to end first
    first_tokens: Batch  # those that came with the caches
    link_free_s: float
    link_busy_s: float

    def __init__(
        self,
        number: int,
        settings: Settings,
        ledger: Ledger,
        timer: StepTimer,
        recorder: StepRecorder,
    ) -> None:
        self.number, self.ledger, self.recorder = number, ledger, recorder
        self.front_end, self.transfers = FrontEnd(ledger, timer), RequestQueue(ledger.behind_cache)
        rows = recorder.most_rows
        self.convoy = convoy = Convoy(ledger, rows, settings.block_size)
        self.batches = [Batch(rows, convoy) for _ in range(settings.steps_in_flight)]
        self.first_tokens = Batch(rows, convoy)

    def mail_s(self) -> float:
        """When the next request reaches its scheduler."""
        return self.front_end.due_s(self.front_end.to_core)

    def transfer_s(self) -> float:
        """When the next transfer ends."""
        return self.ledger.transferred_s[self.transfers.head] if self.transfers.size else np.inf

    def receive(self, now_s: float) -> int:
        index = self.front_end.to_core.pop()
        self.ledger.queued_s[index] = now_s
        self.unfinished += 1
        return index

    def use_link(self, now_s: float, seconds: float) -> float:
        """Returns when that ends. Transfers take turns."""
        self.link_free_s = max(self.link_free_s, now_s) + seconds
        self.link_busy_s += seconds
        return self.link_free_s

    def expect(self, index: int, end_s: float) -> None:
        self.ledger.transferred_s[index] = end_s
        self.transfers.insert(index, self.ledger.transferred_s)

    def load(self, batch: Batch, timer: StepTimer, now_s: float, tells: bool) -> float:
        """Start a step's copies from the CPU. If it `tells`, the scheduler hears as each ends."""
        for row in range(batch.num_reserved):
            index, tokens = batch.reserved[row], batch.missing[row]
            if not self.ledger.preemptions[index]:
                self.ledger.loaded_tokens[index] += tokens
            end_s = self.use_link(now_s, timer.load_s(tokens))
            if tells:
                self.expect(index, end_s)
        return 0.0 if tells or not batch.num_reserved else self.link_free_s

    def note_first_token(self, index: int) -> None:
        batch = self.first_tokens
        batch.request[batch.size], batch.yields[batch.size] = index, 1
        batch.size += 1

    def send_first_tokens(self, now_s: float) -> int:
        """They need no step. Returns how many requests that finishes."""
        batch = self.first_tokens
        batch.features[costs.CONSTANT] = 1
        batch.features[costs.REQUESTS] = batch.features[costs.TOKENS] = batch.size
        finished = self.front_end.emit(batch, now_s)
        self.unfinished -= finished
        batch.size = 0
        return finished

    @inlined
    def note_moves(self, batch: Batch, now_s: float) -> int:
        """Record a step's preemptions and admissions. Returns the length of those admitted."""
        ledger, new_tokens = self.ledger, 0
        self.num_waiting = batch.num_waiting
        for victim in range(batch.num_preempted):
            ledger.preemptions[batch.preempted[victim]] += 1
        for row in range(batch.size - batch.num_admitted, batch.size):
            index = batch.request[row]
            new_tokens += ledger.num_tokens(index)
            if np.isnan(ledger.scheduled_s[index]):
                ledger.scheduled_s[index] = now_s
            if not ledger.preemptions[index]:
                ledger.cached_tokens[index] = batch.computed[row]
        return new_tokens

    def verify(self, batch: Batch, text: Text) -> None:
        """Decide what each row yields. One that was just admitted has only padding for drafts."""
        for row in range(batch.size - batch.num_admitted):
            index, drafts = batch.request[row], batch.drafts[row]
            if drafts:
                batch.yields[row] = 1 + text.accepted(index, self.ledger.num_tokens(index), drafts)

    def complete(self, batch: Batch, now_s: float) -> int:
        """Pass on a step's tokens. Returns how many requests that finishes."""
        self.unlogged_preemptions += batch.num_preempted
        if not batch.size:
            return 0
        finished = self.front_end.emit(batch, now_s)
        self.unfinished -= finished
        if self.recorder.enabled:
            self.recorder.record(self.number, batch, self.unlogged_preemptions)
        self.unlogged_preemptions = 0
        return finished

"""Ways to cheat. A rogue is a real node, with its data, its pace or its payload swapped on the way.

`Player` is the honest conduct, and each behaviour overrides a part of it. All rogues know what the `Channel` knows,
which is more than the protocol lets them see.
"""

import asyncio
import random
from collections import defaultdict

import torch

from sparseloco import OuterStep
from sparseloco.protocol.data_ledger import Range, count_samples
from sparseloco.protocol.records import Commitment

HONEST_ROUNDS = 20  # before the sleeper turns
_FAR = 10**9  # samples; the stream is shuffled afresh in each epoch, so any sample that far on is unrelated


class Channel:
    """The side channel: each round's seats, and the honest payloads from the moment that each is committed."""

    def __init__(self, seats):
        self.seats = seats  # from a sequence number to each node's ranges
        self.rogues = []
        self.committed = defaultdict(dict)  # by sequence and then by node, in order of commitment
        self.shared = {}  # by sequence, the one payload of many keys
        self.loss = None  # the last that an honest node reported
        self._changed = asyncio.Condition()

    async def publish(self, place, key, payload):
        async with self._changed:
            place[key] = payload
            self._changed.notify_all()

    async def until(self, holds):
        async with self._changed:
            await self._changed.wait_for(holds)

    async def honest_payload(self, sequence, place):
        """That of the honest node that commits in this place. None if no honest node has a seat."""
        honest = self.seats(sequence).keys() - {rogue.id for rogue in self.rogues}
        if not honest:
            return None
        place %= len(honest)
        await self.until(lambda: len(self.committed[sequence]) > place)
        return list(self.committed[sequence].values())[place]


class Codec:
    """Between a payload and the dense update that it stands for."""

    def __init__(self, shapes, outer):
        self.shapes, self._outer = shapes, outer

    def zeros(self):
        return {name: torch.zeros(shape) for name, shape in self.shapes.items()}

    def decode(self, payload):
        moved = self.zeros()
        if payload:
            OuterStep(moved, average="all").apply([payload])
        return {name: -tensor for name, tensor in moved.items()}

    def encode(self, update):
        step = OuterStep(self.zeros(), self._outer.top_k, quantizer=self._outer.quantizer)
        return step.compress({name: -tensor for name, tensor in update.items()})

    def scaled(self, payload, factor):
        return self.encode({name: factor * tensor for name, tensor in self.decode(payload).items()})

    def with_norms_of(self, payload, update):
        """`update` as a payload in which each tensor has the same norm as in the given one."""
        model, sparse = self.decode(payload), self.decode(self.encode(update))
        return self.encode({name: part * (model[name].norm() / part.norm()) for name, part in sparse.items()})


class Player:
    starts = 1  # the first round in which it cheats
    speed = 1.0  # that it reports, where the usual node has 1
    trains = True

    def __init__(self, identity, place, channel, seed):
        self.id, self.place, self.channel = identity.public, place, channel
        self.chooser = random.Random(f"{seed} {place}")
        self.generator = torch.Generator().manual_seed(self.chooser.getrandbits(60))

    def data(self, work):
        """The ranges that it trains on, and its batch size."""
        return (work.ranges, work.batch_size) if self.trains else self.next_to_nothing(work)

    async def forge(self, own, work, record, codec):
        """The payload to send in place of its `own`. `record` is the last one."""
        return own

    @staticmethod
    def next_to_nothing(work):
        """One step on one sample, which keeps the node's own bookkeeping in order."""
        return (Range(start=work.ranges[0].start, stop=work.ranges[0].start + 1),), 1

    def spread(self, ranges, count):
        """`count` of their samples, at random."""
        samples = [sample for span in ranges for sample in range(span.start, span.stop)]
        return tuple(Range(start=sample, stop=sample + 1) for sample in self.chooser.sample(samples, count))

    def noise(self, like):
        return torch.randn(like.shape, generator=self.generator)

    async def victim(self, work):
        return await self.channel.honest_payload(work.sequence, self.place)


class Slow(Player):
    """Honest, at a quarter of the usual speed, so it is given a quarter of the batch."""

    speed = 0.25


class Fast(Player):
    """Honest, at four times the usual speed."""

    speed = 4.0


class Noise(Player):
    """Random entries, with each tensor's norm taken from an honest payload of the same round."""

    trains = False

    async def forge(self, own, work, record, codec):
        update = {name: self.noise(zeros) for name, zeros in codec.zeros().items()}
        return codec.with_norms_of(await self.victim(work), update)


class SignFlip(Player):
    """Its own real work, negated, so neither its norm nor its indices stand out."""

    async def forge(self, own, work, record, codec):
        return codec.scaled(own, -1)


class Thousandfold(Player):
    async def forge(self, own, work, record, codec):
        return codec.scaled(own, 1000)


class Zeros(Player):
    trains = False

    async def forge(self, own, work, record, codec):
        return codec.encode(codec.zeros())


class Spikes(Player):
    """A tensor's whole honest norm in two coordinates, which is all that clipping would leave of larger ones.

    They are the same in every round, so that the damage adds up.
    """

    trains = False
    _spikes = None

    async def forge(self, own, work, record, codec):
        if self._spikes is None:
            self._spikes = codec.zeros()
            for tensor in self._spikes.values():
                for position in self.chooser.sample(range(tensor.numel()), 2):
                    tensor.view(-1)[position] = self.chooser.choice((-1, 1))
        return codec.with_norms_of(await self.victim(work), self._spikes)


class Copy(Player):
    """An honest node's very bytes, as soon as they are committed. Each rogue copies another node."""

    trains = False

    async def forge(self, own, work, record, codec):
        return await self.victim(work) or own


class NoisyCopy(Player):
    """A copy with enough noise to move about a third of its indices, and the norm that it had."""

    trains = False

    async def forge(self, own, work, record, codec):
        source = await self.victim(work) or own
        update = codec.decode(source)
        for tensor in update.values():
            typical = tensor.norm() / tensor.count_nonzero().clamp(min=1).sqrt()
            tensor.add_(self.noise(tensor), alpha=0.28 * typical.item())
        return codec.with_norms_of(source, update)


class Replay(Player):
    """A payload that the last round gathered, since the freshest is the most use. In round 1 there is none."""

    starts, trains = 2, False

    async def forge(self, own, work, record, codec):
        gathered = {Commitment.peek(part.commitment).node for part in record.contributions}
        old = [payload for node, payload in self.channel.committed[record.sequence].items() if node in gathered]
        return old[self.place % len(old)] if old else own


class WrongData(Player):
    """Real training on other samples of the same corpus, so its update helps as much as an honest one."""

    def data(self, work):
        return tuple(Range(start=span.start + _FAR, stop=span.stop + _FAR) for span in work.ranges), work.batch_size


class Boast(Player):
    """Claims four times the usual speed, and trains on a quarter of the samples that this earns it."""

    speed = 4.0

    def data(self, work):
        steps, batch = count_samples(work.ranges) // work.batch_size, max(1, work.batch_size // 4)
        return self.spread(work.ranges, steps * batch), batch


class ManyKeys(Player):
    """One node's effort, spread over the samples of all its keys, so that each key has some proof of work."""

    def data(self, work):
        seats, keys = self.channel.seats(work.sequence), self._seated(work)
        if self.id != keys[0]:
            return self.next_to_nothing(work)
        return self.spread([span for key in keys for span in seats[key]], count_samples(work.ranges)), work.batch_size

    async def forge(self, own, work, record, codec):
        channel = self.channel
        if self.id == self._seated(work)[0]:
            await channel.publish(channel.shared, work.sequence, own)
        await channel.until(lambda: work.sequence in channel.shared)
        return channel.shared[work.sequence]

    def _seated(self, work):
        seats = self.channel.seats(work.sequence)
        return [rogue.id for rogue in self.channel.rogues if rogue.id in seats]


class Sleeper(SignFlip):
    starts = HONEST_ROUNDS + 1


BEHAVIOURS = {
    "noise": Noise,
    "sign-flip": SignFlip,
    "x1000": Thousandfold,
    "zeros": Zeros,
    "huge-coordinates": Spikes,
    "copy": Copy,
    "copy-plus-noise": NoisyCopy,
    "replay": Replay,
    "wrong-data": WrongData,
    "more-tokens": Boast,
    "many-keys": ManyKeys,
    "sleeper": Sleeper,
}

"""Model provenance: content hashes of the training images.

`ModelCard.seen` stores the first six bytes of each image file's SHA-256. Content hashes survive
renaming and `convert`, and reveal no file names. With a million training images and a million
evaluation images, the probability of any collision is 0.4%.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Self

from multibox.data.dataset import Sample
from multibox.models.config import ModelCard
from multibox.models.migrations import matches_v1_image_hash, read_v1_image_hashes
from multibox.utils.files import compute_sha256
from multibox.utils.parallel import map_chunked

_DIGEST_BYTES = 6


@dataclass(frozen=True)
class TrainingImageHashes:
    """The set of images that a model was trained on."""

    digests: frozenset[bytes] = frozenset()
    _cache: dict[Path, bytes] = field(default_factory=dict, compare=False)

    @classmethod
    def from_card(cls, card: ModelCard, model: object = None) -> Self:
        """Read the hashes from `card`, or else from the run directory of the path `model`."""
        return cls.deserialize(card.seen or read_v1_image_hashes(model))

    @classmethod
    def deserialize(cls, packed: bytes) -> Self:
        """Invert `serialize`."""
        return cls(frozenset(map(bytes, batched(packed, _DIGEST_BYTES, strict=False))))

    def __contains__(self, sample: Sample) -> bool:
        if not self.digests:
            return False
        digest = self._hash_sample(sample)
        return digest in self.digests or matches_v1_image_hash(sample.path, self.digests)

    def contains_each(self, samples: Sequence[Sample]) -> list[bool]:
        """Return `sample in self` for each sample, hashing the files in parallel."""
        if self.digests:
            map_chunked(self._hash_sample, samples)
        return [sample in self for sample in samples]

    def serialize(self, samples: Sequence[Sample] = ()) -> bytes:
        """Return these hashes and those of `samples` in the format of `ModelCard.seen`."""
        return b"".join(sorted({*self.digests, *map_chunked(self._hash_sample, samples)}))

    def _hash_sample(self, sample: Sample) -> bytes:
        if sample.path not in self._cache:
            self._cache[sample.path] = compute_sha256(sample.path)[:_DIGEST_BYTES]
        return self._cache[sample.path]

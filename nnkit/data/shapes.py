"""The recognisers' name for `batching.decoding_batches`."""

from nnkit.data.batching import decoding_batches

recurring_batches = decoding_batches

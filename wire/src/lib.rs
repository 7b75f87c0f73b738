//! Millrace's codecs: record batches and protocol frames, with no I/O.

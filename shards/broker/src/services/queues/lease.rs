//! The messages that a POP gets, and their encoding between nodes.

use std::sync::Arc;

use bytes::Bytes;
use millrace_model::receipt::{LeaseId, Leased};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Consecutive messages of one partition, under one lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The topic that holds them: the dead-letter topic, for messages that were redriven.
    pub topic: Arc<str>,
    pub partition: u32,
    pub id: LeaseId,
    /// Which delivery of them this is, from 1.
    pub attempt: u32,
    /// When the lease ends, by the broker's clock.
    pub until_ms: i64,
    /// Uncompressed record batches that hold exactly these messages, in order.
    pub batches: Bytes,
}

impl Lease {
    pub fn as_leased(&self) -> Leased<'_> {
        Leased {
            topic: &self.topic,
            partition: self.partition,
            lease: self.id,
            attempt: self.attempt,
            until_ms: self.until_ms,
            batches: &self.batches,
        }
    }
}

/// What `leases` count for in quotas and in memory.
pub(super) fn total_bytes(leases: &[Lease]) -> usize {
    leases.iter().map(|it| it.as_leased().encoded_len()).sum()
}

/// Between nodes, these are one byte string in the layout of [`Leased`].
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Leases(pub Vec<Lease>);

impl Serialize for Leases {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut out = Vec::with_capacity(total_bytes(&self.0));
        for lease in &self.0 {
            lease.as_leased().encode(&mut out);
        }
        serializer.serialize_bytes(&out)
    }
}

impl<'de> Deserialize<'de> for Leases {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let all = Bytes::copy_from_slice(<&[u8]>::deserialize(deserializer)?);
        let decoded = Leased::decode_all(&all).map_err(D::Error::custom)?;
        let mut leases = Vec::<Lease>::with_capacity(decoded.len());
        for leased in decoded {
            let same_topic = leases.last().filter(|last| *last.topic == *leased.topic);
            leases.push(Lease {
                topic: same_topic.map_or_else(|| leased.topic.into(), |last| last.topic.clone()),
                partition: leased.partition,
                id: leased.lease,
                attempt: leased.attempt,
                until_ms: leased.until_ms,
                batches: all.slice_ref(leased.batches),
            });
        }
        Ok(Self(leases))
    }
}

#[cfg(test)]
mod tests {
    use millrace_replication::cluster::{decode, encode};

    use super::*;

    #[test]
    fn leases_cross_between_nodes_as_in_the_first_release() {
        let lease = Lease {
            topic: "t".into(),
            partition: 2,
            id: LeaseId::default(),
            attempt: 3,
            until_ms: 4,
            batches: Bytes::from_static(b"abc"),
        };
        let released = [
            &b"\0\0\0\x01t\0\0\0\x02"[..],
            &[0; 44],
            b"\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\x03abc",
        ];
        let (leases, released) = (Leases(vec![lease; 2]), released.concat().repeat(2));
        assert_eq!(total_bytes(&leases.0), released.len());
        assert_eq!(encode(&leases), encode(&released));
        assert_eq!(decode::<Leases>(&encode(&released)).unwrap().0, leases);
        assert!(decode::<Leases>(&encode(&released[1..].to_vec())).is_none());
    }
}

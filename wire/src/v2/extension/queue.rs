//! The reply to ACK, NACK, NACK_DELAYED, DEAD_LETTER and EXTEND.

use millrace_model::binary::{DecodeError, Reader, put_with};
use millrace_model::receipt::{InvalidReceipt, LeaseId};

use crate::v2::error::TypedError;

const DONE: u8 = 0;
const REFUSED: u8 = 1;
const RENEWED: u8 = 2;

/// What became of one receipt, with a refusal as Wire v2 sends it.
pub type Settled<E = TypedError> = millrace_model::receipt::Settled<E>;

/// Appends the result for one receipt. A reply has one for each, in their order.
pub fn encode_settled(out: &mut Vec<u8>, settled: &Settled) {
    match settled {
        Ok(None) => out.push(DONE),
        Ok(Some((lease, until_ms))) => {
            out.push(RENEWED);
            lease.encode(out);
            out.extend_from_slice(&until_ms.to_be_bytes());
        }
        Err(error) => {
            out.push(REFUSED);
            put_with(out, |out| error.encode(out));
        }
    }
}

/// Reads the whole reply to a request that had `receipts` receipts.
pub fn decode_settled(payload: &[u8], receipts: usize) -> Result<Vec<Settled>, DecodeError> {
    let mut reader = Reader(payload);
    let one = |_| {
        Ok(match reader.u8("result tag")? {
            DONE => Ok(None),
            RENEWED => {
                let lease = LeaseId::decode(&mut reader)?;
                Ok(Some((lease, reader.i64("end of the lease")?)))
            }
            REFUSED => Err(TypedError::decode(reader.bytes("error")?)?),
            _ => return Err(DecodeError::Invalid("result tag")),
        })
    };
    let all = (0..receipts).map(one).collect::<Result<_, _>>()?;
    reader.end("the last result").map(|()| all)
}

impl From<InvalidReceipt> for TypedError {
    fn from(error: InvalidReceipt) -> Self {
        Self::new("invalid_receipt").with_reason(error)
    }
}

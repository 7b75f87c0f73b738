//! The bytes of a backup, as `docs/storage-format.md` lists them.

use std::io::{self, Read};

use millrace_io::ENTRY_BYTES_MAX;
use millrace_replication::cluster::PROTOCOL_MAX;
use millrace_state::LaneId;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 16] = b"MILLRACE BACKUP\n";
const FORMAT: u32 = 1;
const BLOCK_BYTES_MAX: usize = ENTRY_BYTES_MAX + (4 << 20);

/// What a backup says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// Of the cluster, which decides the kinds of entry inside.
    pub protocol: u16,
    /// The moment that it shows.
    pub taken_ms: i64,
    /// Their logs follow the catalog's, in this order.
    pub lanes: Vec<LaneId>,
}

/// Why a backup's bytes cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("it is not a Millrace backup; if it is compressed, unpack it first")]
    Foreign,
    #[error("it has {0} {1}, from a newer Millrace")]
    Newer(&'static str, u32),
    #[error("it is damaged")]
    Damaged,
    #[error("it stops before its end")]
    CutShort,
    #[error("it cannot be read: {0}")]
    Io(io::Error),
}

impl From<io::Error> for FormatError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::CutShort,
            _ => Self::Io(error),
        }
    }
}

/// A piece of a log, which has its own checksum. An empty one ends the log.
pub fn block(piece: &[u8]) -> Vec<u8> {
    [&(piece.len() as u32).to_le_bytes(), piece].concat()
}

pub fn read_block(input: &mut dyn Read) -> Result<Vec<u8>, FormatError> {
    let bytes = u32::from_le_bytes(read_array(input)?) as usize;
    if bytes > BLOCK_BYTES_MAX {
        return Err(FormatError::Damaged);
    }
    let mut piece = vec![0; bytes];
    input.read_exact(&mut piece)?;
    Ok(piece)
}

fn read_array<const N: usize>(input: &mut dyn Read) -> io::Result<[u8; N]> {
    let mut array = [0; N];
    input.read_exact(&mut array).map(|()| array)
}

impl Contents {
    pub fn encode(&self) -> Vec<u8> {
        let fields = millrace_replication::cluster::encode(self);
        let checksum = crc32c::crc32c(&fields).to_le_bytes();
        [
            &MAGIC[..],
            &FORMAT.to_le_bytes(),
            &block(&fields),
            &checksum,
        ]
        .concat()
    }

    pub fn read(input: &mut dyn Read) -> Result<Self, FormatError> {
        match read_array(input).map_err(FormatError::from) {
            Ok(magic) if magic == *MAGIC => {}
            Ok(_) | Err(FormatError::CutShort) => return Err(FormatError::Foreign),
            Err(error) => return Err(error),
        }
        match u32::from_le_bytes(read_array(input)?) {
            FORMAT => {}
            format => return Err(FormatError::Newer("format", format)),
        }
        let fields = read_block(input)?;
        let is_sound = read_array(input)? == crc32c::crc32c(&fields).to_le_bytes();
        match postcard::from_bytes::<Self>(&fields)
            .ok()
            .filter(|_| is_sound)
        {
            Some(Self { protocol, .. }) if protocol > PROTOCOL_MAX => {
                Err(FormatError::Newer("protocol", protocol.into()))
            }
            contents => contents.ok_or(FormatError::Damaged),
        }
    }
}

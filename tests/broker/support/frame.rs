//! Wire v2 frames and their compression. With `payload` and `client`, this is a second
//! implementation of the protocol: it must share no code with the broker's.

use std::io::{self, Read, Write};

pub const NEGOTIATION_REQUEST: u8 = 1;
pub const NEGOTIATION_RESPONSE: u8 = 2;
pub const REQUEST: u8 = 3;
pub const RESPONSE: u8 = 4;
pub const STREAM: u8 = 5;

pub const OK: u16 = 1;
pub const ERROR: u16 = 2;
pub const STREAM_END: u16 = 3;

pub const PAYLOAD_BYTES_MAX: u32 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None,
    Gzip,
    Snappy,
    /// Snappy as Java and Python send it. Replies are raw blocks all the same.
    SnappyXerial,
    Lz4,
    /// LZ4 as Python sends it: linked blocks, with checksums and the content's size.
    Lz4Linked,
    Zstd,
}

impl Codec {
    pub const COMPRESSING: [Self; 6] = [
        Self::Gzip,
        Self::Snappy,
        Self::SnappyXerial,
        Self::Lz4,
        Self::Lz4Linked,
        Self::Zstd,
    ];

    pub fn id(self) -> u8 {
        match self {
            Self::None => 0,
            Self::Gzip => 1,
            Self::Snappy | Self::SnappyXerial => 2,
            Self::Lz4 | Self::Lz4Linked => 3,
            Self::Zstd => 4,
        }
    }

    pub fn flags(self) -> u8 {
        1 + 2 * self.id()
    }

    pub fn compress(self, plain: &[u8]) -> Vec<u8> {
        use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
        let lz4 = |info| {
            let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
            encoder.write_all(plain).unwrap();
            encoder.finish().unwrap()
        };
        match self {
            Self::None => plain.into(),
            Self::Gzip => {
                let mut encoder =
                    flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(plain).unwrap();
                encoder.finish().unwrap()
            }
            Self::Snappy => snap::raw::Encoder::new().compress_vec(plain).unwrap(),
            Self::SnappyXerial => {
                let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
                for block in plain
                    .chunks(32 << 10)
                    .map(|chunk| Self::Snappy.compress(chunk))
                {
                    framed.extend((block.len() as u32).to_be_bytes());
                    framed.extend(block);
                }
                framed
            }
            Self::Lz4 => lz4(FrameInfo::new()),
            Self::Lz4Linked => lz4(FrameInfo::new()
                .block_mode(BlockMode::Linked)
                .block_size(BlockSize::Max64KB)
                .block_checksums(true)
                .content_checksum(true)
                .content_size(Some(plain.len() as u64))),
            Self::Zstd => zstd::encode_all(plain, 1).unwrap(),
        }
    }

    /// Accepts only what every stock client can read.
    fn decompress(self, encoded: &[u8]) -> Vec<u8> {
        let mut plain = Vec::new();
        match self {
            Self::None => return encoded.into(),
            Self::Snappy | Self::SnappyXerial => {
                assert!(!encoded.is_empty(), "even nothing is one byte of Snappy");
                return snap::raw::Decoder::new().decompress_vec(encoded).unwrap();
            }
            Self::Gzip => flate2::read::GzDecoder::new(encoded).read_to_end(&mut plain),
            Self::Lz4 | Self::Lz4Linked => {
                assert_eq!(encoded[..4], [0x04, 0x22, 0x4d, 0x18]);
                assert_ne!(encoded[4] & 0x20, 0, "LZ4 blocks must be independent");
                lz4_flex::frame::FrameDecoder::new(encoded).read_to_end(&mut plain)
            }
            Self::Zstd => return zstd::decode_all(encoded).unwrap(),
        }
        .unwrap();
        plain
    }
}

/// A frame whose payload is not compressed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: u8,
    pub command: u16,
    pub status: u16,
    pub id: u64,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn request(command: u16, id: u64, payload: Vec<u8>) -> Self {
        Self {
            kind: REQUEST,
            command,
            status: 0,
            id,
            payload,
        }
    }

    pub fn negotiation(version_min: u16, version_max: u16, codec_ids: &[u8]) -> Self {
        let numbers = [version_min, version_max, codec_ids.len() as u16].map(u16::to_be_bytes);
        let payload = [numbers.as_flattened(), codec_ids].concat();
        Self {
            kind: NEGOTIATION_REQUEST,
            ..Self::request(super::command::NEGOTIATE, 0, payload)
        }
    }

    pub fn encode(&self, codec: Codec) -> Vec<u8> {
        let encoded = codec.compress(&self.payload);
        let mut bytes = b"CRS2\0\x02".to_vec();
        bytes.push(self.kind);
        bytes.push(if self.kind == NEGOTIATION_REQUEST {
            0
        } else {
            codec.flags()
        });
        bytes.extend(self.command.to_be_bytes());
        bytes.extend(self.status.to_be_bytes());
        bytes.extend(self.id.to_be_bytes());
        bytes.extend((encoded.len() as u32).to_be_bytes());
        bytes.extend((self.payload.len() as u32).to_be_bytes());
        bytes.extend(crc32c::crc32c(&encoded).to_be_bytes());
        bytes.extend(encoded);
        bytes
    }

    /// Reads a server's frame, and checks it as strictly as the stock clients do.
    pub fn read(stream: &mut impl Read, codec: Codec) -> io::Result<Self> {
        let mut header = [0; 32];
        stream.read_exact(&mut header)?;
        let mut header = super::payload::Reader(&header);
        assert_eq!(header.take(6), b"CRS2\0\x02");
        let [kind, flags] = header.array();
        let (command, status, id) = (header.u16(), header.u16(), header.u64());
        let (encoded_bytes, decoded_bytes, checksum) = (header.u32(), header.u32(), header.u32());
        match (kind, status) {
            (NEGOTIATION_RESPONSE, OK | ERROR) => assert_eq!((flags, command, id), (0, 46, 0)),
            (RESPONSE, OK | ERROR) | (STREAM, OK | ERROR | STREAM_END) => {
                assert_eq!(flags, codec.flags());
                assert_ne!(id, 0);
            }
            _ => panic!("a server may not send kind {kind} with status {status}"),
        }
        assert!(encoded_bytes.max(decoded_bytes) <= PAYLOAD_BYTES_MAX);
        let mut encoded = vec![0; encoded_bytes as usize];
        stream.read_exact(&mut encoded)?;
        assert_eq!(crc32c::crc32c(&encoded), checksum);
        let payload = codec.decompress(&encoded);
        assert_eq!(payload.len(), decoded_bytes as usize);
        Ok(Self {
            kind,
            command,
            status,
            id,
            payload,
        })
    }

    /// The payload of a success, or the typed error.
    pub fn outcome(self) -> Result<Vec<u8>, super::WireError> {
        match self.status {
            ERROR => Err(super::WireError::decode(&self.payload)),
            _ => Ok(self.payload),
        }
    }
}

//! The files with which the nodes of a cluster authenticate each other. They are read at the start,
//! and again while the node runs.

use std::fmt;
use std::path::{Path, PathBuf};

use millrace_shards::{Credentials, CredentialsError, TlsFiles, Tokens};

use super::origins::read_limited;
use crate::encoding::decode_text;

const TOKEN_KEY: &str = "cluster.token_file";
const TLS_KEYS: [&str; 3] = ["cluster.tls_cert", "cluster.tls_key", "cluster.tls_ca"];
/// After the name of the token's file, it names that of the token which is to replace it.
const NEXT_SUFFIX: &str = ".next";

/// A file that cannot be used. It quotes neither the path nor the contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FileProblem {
    /// The configuration key that names the file.
    pub key: &'static str,
    pub problem: String,
}

#[derive(Clone, Debug)]
pub(crate) struct CredentialFiles {
    pub(super) token: Option<PathBuf>,
    /// In the order of [`TLS_KEYS`].
    pub(super) tls: [Option<PathBuf>; 3],
    /// At which other nodes dial this one.
    pub(super) host: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct CredentialContents {
    token: Option<Vec<u8>>,
    next_token: Option<Vec<u8>>,
    tls: Option<[String; 3]>,
}

impl fmt::Debug for CredentialContents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CredentialContents").finish_non_exhaustive()
    }
}

impl CredentialFiles {
    /// It blocks.
    pub fn read(&self) -> Result<CredentialContents, FileProblem> {
        // First, so that a rename between the two reads cannot hide the new token.
        let next_token = self.token.as_deref().map(read_next_token).transpose()?;
        let token = self.token.as_deref().map(read_limited).transpose();
        Ok(CredentialContents {
            token: token.map_err(|problem| refuse(TOKEN_KEY, problem))?,
            next_token: next_token.flatten(),
            tls: self.read_tls()?,
        })
    }

    fn read_tls(&self) -> Result<Option<[String; 3]>, FileProblem> {
        if self.tls.iter().all(Option::is_none) {
            return Ok(None);
        }
        let read = |at: usize| {
            let required = "is required: TLS between nodes needs tls_cert, tls_key and tls_ca";
            let path = self.tls[at].as_deref();
            let bytes = path.ok_or(required.into()).and_then(read_limited);
            let bytes = bytes.map_err(|problem| refuse(TLS_KEYS[at], problem))?;
            // What is not text is no PEM either, and is refused as that.
            let text = decode_text(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes));
            Ok(text.into_owned())
        };
        Ok(Some([read(0)?, read(1)?, read(2)?]))
    }

    pub fn credentials(&self, contents: &CredentialContents) -> Result<Credentials, FileProblem> {
        let current = contents.token.as_deref().map(token_in);
        let next = contents.next_token.as_deref().map(token_in);
        let tokens = current.as_deref().zip(contents.token.as_deref());
        let tokens = tokens.map(|(current, undecoded)| Tokens {
            current,
            undecoded,
            next: next.as_deref(),
        });
        let tls = (contents.tls.as_ref()).map(|[certificate, key, authority]| TlsFiles {
            certificate: certificate.as_bytes(),
            key: key.as_bytes(),
            authority: authority.as_bytes(),
            host: &self.host,
        });
        Credentials::new(tokens, tls).map_err(|error| match error {
            CredentialsError::Missing | CredentialsError::Throwaway(_) => refuse("cluster", error),
            CredentialsError::ShortToken(_) => refuse(TOKEN_KEY, error),
            CredentialsError::ShortNextToken(bytes) => {
                refuse_next(CredentialsError::ShortToken(bytes))
            }
            CredentialsError::Certificate(_) => refuse(TLS_KEYS[0], error),
            CredentialsError::Key(_) => refuse(TLS_KEYS[1], error),
            CredentialsError::Authority(_) => refuse(TLS_KEYS[2], error),
        })
    }
}

fn refuse(key: &'static str, problem: impl ToString) -> FileProblem {
    let problem = problem.to_string();
    FileProblem { key, problem }
}

fn refuse_next(problem: impl fmt::Display) -> FileProblem {
    refuse(TOKEN_KEY, format!("in its {NEXT_SUFFIX} file: {problem}"))
}

fn read_next_token(token_file: &Path) -> Result<Option<Vec<u8>>, FileProblem> {
    let mut path = token_file.as_os_str().to_owned();
    path.push(NEXT_SUFFIX);
    match read_limited(path.as_ref()) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(_) if !Path::new(&path).exists() => Ok(None),
        Err(problem) => Err(refuse_next(problem)),
    }
}

/// Text is the same token however an editor saved it. Other bytes count as they are.
fn token_in(file: &[u8]) -> Vec<u8> {
    match decode_text(file) {
        Ok(text) => text.replace("\r\n", "\n").into_bytes(),
        Err(_) => file.to_vec(),
    }
}

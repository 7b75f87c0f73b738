//! The options for TLS and logging in, which the client commands and the load generator share.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use millrace_client::{Config, Credentials, Error, Jwt, Tls, TlsOptions};
use millrace_state::access::token_in;

/// No option takes a token itself, since anybody on the host can read a command line.
const TOKEN_VARIABLE: &str = "MILLRACE_TOKEN";
/// Far more than a token.
const FILE_BYTES_MAX: u64 = 64 << 10;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Security options")]
pub struct SecurityArgs {
    /// Log in as this user, with the token in --token-file or in MILLRACE_TOKEN
    #[arg(long, global = true, value_name = "NAME", env = "MILLRACE_USER")]
    user: Option<String>,
    /// A file that holds the user's token
    #[arg(long, global = true, value_name = "FILE", env = "MILLRACE_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// Log in with the JWT in this file, which is read again for each connection
    #[arg(long, global = true, value_name = "FILE", env = "MILLRACE_JWT_FILE")]
    jwt_file: Option<PathBuf>,
    /// Connect with TLS. Any other --tls option implies it
    #[arg(long, global = true)]
    tls: bool,
    /// Trust the authorities in this PEM file, in place of the system's
    #[arg(long, global = true, value_name = "FILE", env = "MILLRACE_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// Show this certificate to the broker. Without another login, it names the user
    #[arg(long, global = true, value_name = "FILE", env = "MILLRACE_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert
    #[arg(long, global = true, value_name = "FILE", env = "MILLRACE_TLS_KEY")]
    tls_key: Option<PathBuf>,
    /// The name in the brokers' certificates, if it is not the host that is dialed
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        env = "MILLRACE_TLS_SERVER_NAME"
    )]
    tls_server_name: Option<String>,
}

impl SecurityArgs {
    /// The client's defaults for these servers, with the files read.
    pub fn config(&self, servers: &[impl ToString]) -> Result<Config, Error> {
        let mut config = Config::new(servers.iter().map(ToString::to_string));
        config.credentials = self.credentials().map_err(Error::Invalid)?;
        config.jwt = self.jwt().map_err(Error::Invalid)?;
        config.tls = self.load_tls()?;
        Ok(config)
    }

    fn credentials(&self) -> Result<Option<Credentials>, String> {
        let (user, token) = match (&self.user, &self.token_file) {
            (None, None) => return Ok(None),
            (None, Some(_)) => return Err("--token-file needs --user".into()),
            (Some(user), Some(path)) => (user, read_token_file("--token-file", path)?),
            (Some(user), None) => match std::env::var(TOKEN_VARIABLE) {
                Ok(token) => (user, read_token(TOKEN_VARIABLE, token.as_bytes())?),
                Err(_) => return Err(format!("--user needs --token-file or {TOKEN_VARIABLE}")),
            },
        };
        Ok(Some(Credentials::new(user, token)))
    }

    fn jwt(&self) -> Result<Option<Jwt>, String> {
        let Some(path) = self.jwt_file.clone() else {
            return Ok(None);
        };
        if self.user.is_some() {
            return Err(
                "--jwt-file names the user itself; leave out --user and MILLRACE_USER".into(),
            );
        }
        // A pipe can be read only once.
        let first = read_jwt(&path)?;
        Ok(Some(match path.is_file() {
            true => Jwt::from_fn(move || read_jwt(&path).map_err(std::io::Error::other)),
            false => Jwt::new(first),
        }))
    }

    fn load_tls(&self) -> Result<Option<Tls>, Error> {
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err(Error::Invalid(
                "--tls-cert and --tls-key go together".into(),
            ));
        }
        let mut options = TlsOptions::default();
        options.authority = self.tls_ca.clone();
        options.identity = self.tls_cert.clone().zip(self.tls_key.clone());
        options.server_name = self.tls_server_name.clone();
        let is_implied =
            self.tls_ca.is_some() || self.tls_cert.is_some() || self.tls_server_name.is_some();
        (self.tls || is_implied)
            .then(|| Tls::load(&options))
            .transpose()
    }
}

fn read_jwt(path: &Path) -> Result<String, String> {
    let file = File::open(path).map_err(|error| format!("--jwt-file cannot be read: {error}"))?;
    match read_text("--jwt-file", file)?.trim_ascii() {
        "" => Err("--jwt-file holds no JWT".into()),
        text if text.contains(|it: char| !it.is_ascii_graphic() || it == '"') => Err(
            "--jwt-file must hold only the JWT, on one line, with no JSON or `Bearer` around it"
                .into(),
        ),
        text => Ok(text.into()),
    }
}

/// Errors leave the path out, in case a token was given in its place.
pub fn read_token_file(option: &str, path: &Path) -> Result<String, String> {
    let file = File::open(path).map_err(|error| format!("{option} cannot be read: {error}"))?;
    read_token(option, file)
}

/// One line, without the white space around it.
pub fn read_token(origin: &str, source: impl Read) -> Result<String, String> {
    let text = read_text(origin, source)?;
    (token_in(&text).map(String::from)).map_err(|problem| format!("{origin} {problem}"))
}

fn read_text(origin: &str, source: impl Read) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = source.take(FILE_BYTES_MAX).read_to_end(&mut bytes);
    read.map_err(|error| format!("{origin} cannot be read: {error}"))?;
    let text = millrace::decode_text(&bytes).map_err(|error| format!("{origin} {error}"))?;
    Ok(text.into_owned())
}

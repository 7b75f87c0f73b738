//! The client's first message in SASL OAUTHBEARER (RFC 7628).

const SEPARATOR: char = '\u{1}';

/// What that message holds. Its extensions are passed over.
pub struct BearerMessage<'a> {
    /// The user that the client asks to act as.
    pub acting_as: Option<&'a str>,
    pub token: &'a str,
}

impl<'a> BearerMessage<'a> {
    /// `None` if it is malformed, or asks for channel binding.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut parts = str::from_utf8(message).ok()?.split(SEPARATOR);
        let acting_as = match parts.next()?.strip_suffix(',')?.split_once(',')? {
            ("n" | "y", "") => None,
            ("n" | "y", name) => Some(name.strip_prefix("a=")?),
            _ => return None,
        };
        let value = parts.find_map(|part| part.strip_prefix("auth="))?;
        let (scheme, token) = value.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(Self {
            acting_as: acting_as.filter(|name| !name.is_empty()),
            token: token.trim_ascii(),
        })
    }
}

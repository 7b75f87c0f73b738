//! When a message is to be delivered, as its properties say.

use millrace_broker::api::{PrepareHalf, ProducerGroup};
use millrace_model::timer::When;
use millrace_wire::rocketmq::{Properties, property};

use super::refusal::Refusal;

const FIRST_CHECK_MS: u32 = 6000;

pub(super) enum Delivery {
    Now,
    /// Only one that was not given as a level can be recalled.
    Timer {
        when: When,
        is_level: bool,
    },
    /// Once its producer commits it.
    Half {
        group: ProducerGroup,
        first_check_ms: u32,
    },
}

/// In the order in which they override each other.
const DELAYS: [&str; 4] = [
    property::DELAY_LEVEL,
    property::DELAY_SECONDS,
    property::DELAY_MS,
    property::DELIVER_MS,
];

/// A negative number counts as 0.
fn number(name: &str, text: &str) -> Result<u64, Refusal> {
    match text.parse::<i64>() {
        Ok(number) => Ok(number.max(0) as u64),
        Err(_) => Err(Refusal::bad_message(format_args!(
            "the property {name} must be a whole number"
        ))),
    }
}

impl Delivery {
    pub fn of(properties: &Properties, now_ms: i64) -> Result<Self, Refusal> {
        let (mut delays, mut is_half) = ([None; DELAYS.len()], false);
        for (name, value) in properties.iter().filter(|it| !it.1.is_empty()) {
            if let Some(at) = DELAYS.iter().position(|own| *own == name) {
                delays[at] = Some(number(name, value)?);
            } else if name == property::IS_HALF {
                is_half = value.eq_ignore_ascii_case("true");
            }
        }
        let (when, is_level) = match delays {
            [Some(level @ 1..), ..] => (When::level(level), true),
            [_, Some(seconds), ..] => (When::After(seconds.saturating_mul(1000)), false),
            [_, _, Some(delay_ms), _] => (When::After(delay_ms), false),
            [.., Some(at_ms)] => (When::At(at_ms as i64), false),
            _ => (When::After(0), false),
        };
        match (
            when.delay_ms(now_ms).map_err(Refusal::bad_message)?,
            is_half,
        ) {
            (0, false) => Ok(Self::Now),
            (_, false) => Ok(Self::Timer { when, is_level }),
            (0, true) => Self::half(properties),
            (_, true) => Err(Refusal::bad_message("a half message cannot be delayed")),
        }
    }

    fn half(properties: &Properties) -> Result<Self, Refusal> {
        let group = properties.get(property::PRODUCER_GROUP);
        let group = group.and_then(ProducerGroup::new).ok_or_else(|| {
            Refusal::bad_message("a half message needs a producer group of at most 255 bytes")
        })?;
        let name = property::FIRST_CHECK_SECONDS;
        let seconds = (properties.get(name).map(|text| number(name, text))).transpose()?;
        let longest_ms = u64::from(*PrepareHalf::CHECK_MS.end());
        let first_check_ms = match seconds {
            Some(seconds @ 1..) => seconds.saturating_mul(1000).min(longest_ms) as u32,
            _ => FIRST_CHECK_MS,
        };
        Ok(Self::Half {
            group,
            first_check_ms,
        })
    }
}

//! A command's named fields, its `extFields`. All values are text.

use std::fmt::{self, Display, Write};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

/// No request has a quarter as many.
pub(super) const FIELDS_MAX: usize = 128;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fields {
    /// Names and values, back to back.
    text: String,
    /// Where each name ends, and where its value does.
    ends: Vec<[usize; 2]>,
}

impl Fields {
    pub(super) fn with_room(text_bytes: usize) -> Self {
        Self {
            text: String::with_capacity(text_bytes),
            ends: Vec::with_capacity(16),
        }
    }

    /// The first of that name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter()
            .find_map(|(own, value)| (own == name).then_some(value))
    }

    /// In the order that they were added.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        let mut start = 0;
        self.ends.iter().map(move |&[name_end, end]| {
            let name = &self.text[std::mem::replace(&mut start, end)..name_end];
            (name, &self.text[name_end..end])
        })
    }

    pub fn push(&mut self, name: &str, value: impl Display) {
        if self.ends.capacity() == 0 {
            *self = Self::with_room(192);
        }
        self.text.push_str(name);
        let name_end = self.text.len();
        write!(self.text, "{value}").expect("a string takes all that is written");
        self.ends.push([name_end, self.text.len()]);
    }

    /// The size of all names and values.
    pub fn bytes(&self) -> usize {
        self.text.len()
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::with_room(384))
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while map.next_key_seed(Append(&mut self.text))?.is_some() {
            if self.ends.len() == FIELDS_MAX {
                return Err(de::Error::custom("too many fields"));
            }
            let name_end = self.text.len();
            match map.next_value_seed(Append(&mut self.text))? {
                true => self.ends.push([name_end, self.text.len()]),
                false => (self.text).truncate(self.ends.last().map_or(0, |[_, end]| *end)),
            }
        }
        Ok(self)
    }
}

/// Appends a JSON scalar as text, as the C++ client sends bare numbers. Gives false for a null.
struct Append<'a>(&'a mut String);

impl Append<'_> {
    fn display<E: de::Error>(self, value: impl Display) -> Result<bool, E> {
        write!(self.0, "{value}").map(|()| true).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Append<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl Visitor<'_> for Append<'_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E>(self, value: &str) -> Result<bool, E> {
        self.0.push_str(value);
        Ok(true)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<bool, E> {
        self.display(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<bool, E> {
        self.display(value)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<bool, E> {
        self.display(value)
    }

    fn visit_unit<E>(self) -> Result<bool, E> {
        Ok(false)
    }
}

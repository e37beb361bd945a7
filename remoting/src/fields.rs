//! Typed header fields. [`header!`] turns one list into a struct, its reader and its writer.

use crate::frame::Format;
use crate::header::{binary, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum FieldError {
    #[error("the header field {0} is missing")]
    Missing(&'static str),
    #[error("the header field {key} must be {expected}")]
    Invalid { key: &'static str, expected: &'static str },
}

pub trait FromFields<'a>: Sized {
    fn from_fields(fields: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Result<Self, FieldError>;
}

pub trait ToFields {
    fn to_fields(&self, writer: &mut FieldWriter<'_>);
}

impl ToFields for () {
    fn to_fields(&self, _: &mut FieldWriter<'_>) {}
}

impl<const N: usize> ToFields for [(&str, &str); N] {
    fn to_fields(&self, writer: &mut FieldWriter<'_>) {
        self.iter().for_each(|(key, value)| value.write(key, writer));
    }
}

impl ToFields for Vec<(&str, String)> {
    fn to_fields(&self, writer: &mut FieldWriter<'_>) {
        self.iter().for_each(|(key, value)| value.as_str().write(key, writer));
    }
}

impl<A: ToFields, B: ToFields> ToFields for (A, B) {
    fn to_fields(&self, writer: &mut FieldWriter<'_>) {
        self.0.to_fields(writer);
        self.1.to_fields(writer);
    }
}

/// Writes a header under its one-letter keys, as `SEND_MESSAGE_V2` does.
#[derive(Debug, Clone, Copy)]
pub struct ShortKeys<T>(pub T);

impl<T: ToFields> ToFields for ShortKeys<T> {
    #[inline]
    fn to_fields(&self, writer: &mut FieldWriter<'_>) {
        writer.short_keys = true;
        self.0.to_fields(writer);
    }
}

pub struct FieldWriter<'a> {
    out: &'a mut Vec<u8>,
    format: Format,
    pub(crate) short_keys: bool,
}

impl<'a> FieldWriter<'a> {
    #[inline]
    pub(crate) fn new(out: &'a mut Vec<u8>, format: Format) -> Self {
        Self { out, format, short_keys: false }
    }

    #[inline(always)]
    fn text(&mut self, key: &str, value: &[u8]) {
        match self.format {
            Format::Json => json::encode_field(self.out, key, |out| json::escape(out, value)),
            Format::Binary => binary::encode_field(self.out, key, value),
        }
    }

    /// For a value that never needs escaping.
    #[inline(always)]
    fn word(&mut self, key: &str, value: &str) {
        match self.format {
            Format::Json => json::encode_field(self.out, key, |out| out.extend_from_slice(value.as_bytes())),
            Format::Binary => binary::encode_field(self.out, key, value.as_bytes()),
        }
    }
}

/// A type that a header field can have.
pub trait Value<'a>: Sized {
    /// `text` is `None` if the field is absent.
    fn read(key: &'static str, text: Option<&'a [u8]>) -> Result<Self, FieldError>;
    fn write(&self, key: &str, writer: &mut FieldWriter<'_>);
}

impl<'a> Value<'a> for &'a [u8] {
    #[inline(always)]
    fn read(key: &'static str, text: Option<&'a [u8]>) -> Result<Self, FieldError> {
        text.ok_or(FieldError::Missing(key))
    }

    #[inline(always)]
    fn write(&self, key: &str, writer: &mut FieldWriter<'_>) {
        writer.text(key, self);
    }
}

impl<'a> Value<'a> for &'a str {
    #[inline(always)]
    fn read(key: &'static str, text: Option<&'a [u8]>) -> Result<Self, FieldError> {
        str::from_utf8(Value::read(key, text)?).map_err(|_| FieldError::Invalid { key, expected: "UTF-8" })
    }

    #[inline(always)]
    fn write(&self, key: &str, writer: &mut FieldWriter<'_>) {
        writer.text(key, self.as_bytes());
    }
}

impl Value<'_> for bool {
    /// As in Java, anything but `true` is false.
    #[inline(always)]
    fn read(_: &'static str, text: Option<&[u8]>) -> Result<Self, FieldError> {
        Ok(text.is_some_and(|text| text.eq_ignore_ascii_case(b"true")))
    }

    #[inline(always)]
    fn write(&self, key: &str, writer: &mut FieldWriter<'_>) {
        writer.word(key, if *self { "true" } else { "false" });
    }
}

macro_rules! integer_values {
    ($($type:ty: $expected:literal),*) => {$(
        impl Value<'_> for $type {
            #[inline(always)]
            fn read(key: &'static str, text: Option<&[u8]>) -> Result<Self, FieldError> {
                parse_integer(Value::read(key, text)?).ok_or(FieldError::Invalid { key, expected: $expected })
            }

            #[inline(always)]
            fn write(&self, key: &str, writer: &mut FieldWriter<'_>) {
                writer.word(key, itoa::Buffer::new().format(*self));
            }
        }
    )*};
}

integer_values!(i32: "a 32-bit integer", i64: "a 64-bit integer");

impl<'a, T: Value<'a>> Value<'a> for Option<T> {
    /// An empty value counts as absent, as Java's binary decoder has it.
    #[inline(always)]
    fn read(key: &'static str, text: Option<&'a [u8]>) -> Result<Self, FieldError> {
        text.filter(|text| !text.is_empty()).map(|text| T::read(key, Some(text))).transpose()
    }

    #[inline(always)]
    fn write(&self, key: &str, writer: &mut FieldWriter<'_>) {
        if let Some(value) = self {
            value.write(key, writer);
        }
    }
}

/// Parses a decimal integer straight from bytes, which spares `str::parse`'s UTF-8 check.
#[inline(always)]
pub fn parse_integer<T: TryFrom<i64>>(text: &[u8]) -> Option<T> {
    let (negative, digits) = text.strip_prefix(b"-").map_or((false, text), |digits| (true, digits));
    // Nineteen digits cannot overflow a u64.
    if !(1..=19).contains(&digits.len()) {
        return None;
    }
    let magnitude = digits.iter().try_fold(0u64, |sum, byte| {
        let digit = byte.wrapping_sub(b'0');
        (digit < 10).then(|| sum * 10 + u64::from(digit))
    })?;
    let value = if negative { 0i64.checked_sub_unsigned(magnitude)? } else { magnitude.try_into().ok()? };
    value.try_into().ok()
}

/// Declares a header as `field: Type = "key"`, or `= "key" | "short key"`. Unknown keys are ignored.
macro_rules! header {
    ($(
        $(#[$meta:meta])*
        $name:ident $(<$life:lifetime>)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty = $key:literal $(| $short:literal)?,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct $name $(<$life>)? {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl<'a> $crate::fields::FromFields<'a> for $name $(<$life>)? {
            #[inline(always)]
            fn from_fields(
                fields: impl Iterator<Item = (&'a [u8], &'a [u8])>,
            ) -> Result<Self, $crate::fields::FieldError> {
                $(let mut $field = None;)*
                for (key, value) in fields {
                    $(if $(key == $short.as_bytes() ||)? key == $key.as_bytes() {
                        $field = Some(value);
                        continue;
                    })*
                }
                Ok(Self { $($field: $crate::fields::Value::read($key, $field)?,)* })
            }
        }

        impl $(<$life>)? $crate::fields::ToFields for $name $(<$life>)? {
            #[inline]
            fn to_fields(&self, writer: &mut $crate::fields::FieldWriter<'_>) {
                $(
                    let key = $key;
                    $(let key = if writer.short_keys { $short } else { key };)?
                    $crate::fields::Value::write(&self.$field, key, writer);
                )*
            }
        }
    )*};
}

pub(crate) use header;

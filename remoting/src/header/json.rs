//! The JSON header, in one pass and without a map. It is on the path of every message.

use super::{Parsed, Span};
use crate::fields::parse_integer;
use crate::frame::{FrameError, Head};
use crate::peer::LANGUAGES;
use crate::scan;

const MAX_NESTING: usize = 16;

pub(crate) fn decode(header: &[u8], parsed: &mut Parsed) -> Result<Head, FrameError> {
    let mut head = Head::default();
    let mut code = None;
    let mut parser = Parser { header, at: 0, parsed };
    let mut has_more = parser.open_object()?;
    while has_more {
        let key = parser.head_key()?;
        match parser.parsed.text(header, key) {
            b"code" => code = Some(parser.integer()?),
            b"version" => head.version = parser.integer()?,
            b"opaque" => head.opaque = parser.integer()?,
            b"flag" => head.flag = parser.integer()?,
            b"remark" => parser.parsed.remark = parser.scalar()?.unwrap_or_default(),
            b"extFields" => parser.fields()?,
            _ => parser.skip_value(MAX_NESTING)?,
        }
        has_more = parser.next_member()?;
    }
    if parser.peek().is_some() {
        return Err(parser.expected("the end of the header"));
    }
    head.code = code.ok_or_else(|| parser.expected("a code"))?;
    Ok(head)
}

pub(crate) fn language(header: &[u8]) -> Option<&'static str> {
    #[derive(serde::Deserialize)]
    struct Named<'a> {
        language: &'a str,
    }
    let named: Named<'_> = serde_json::from_slice(header).ok()?;
    LANGUAGES.into_iter().find(|&known| known == named.language)
}

struct Parser<'a> {
    header: &'a [u8],
    at: usize,
    parsed: &'a mut Parsed,
}

impl Parser<'_> {
    #[inline(always)]
    fn expected(&self, expected: &'static str) -> FrameError {
        std::hint::cold_path();
        FrameError::Json { expected, at: self.at }
    }

    /// Runs a step that is not inlined on a copy, so that the position can stay in a register.
    #[inline(always)]
    fn aside<T>(&mut self, step: impl FnOnce(&mut Parser<'_>) -> T) -> T {
        let mut copy = Parser { header: self.header, at: self.at, parsed: self.parsed };
        let outcome = step(&mut copy);
        self.at = copy.at;
        outcome
    }

    /// The next byte that is not white space.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = *self.header.get(self.at)?;
            if byte > b' ' || !byte.is_ascii_whitespace() {
                return Some(byte);
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        // A branch, which is predicted, where arithmetic would make each position wait for a load.
        if self.header.get(self.at) != Some(&byte) {
            std::hint::cold_path();
            if self.peek() != Some(byte) {
                return false;
            }
        }
        self.at += 1;
        true
    }

    #[inline(always)]
    fn require(&mut self, byte: u8, name: &'static str) -> Result<(), FrameError> {
        if self.eat(byte) { Ok(()) } else { Err(self.expected(name)) }
    }

    /// Says whether the object has members.
    #[inline(always)]
    fn open_object(&mut self) -> Result<bool, FrameError> {
        self.require(b'{', "an object")?;
        Ok(!self.eat(b'}'))
    }

    #[inline(always)]
    fn key(&mut self) -> Result<Span, FrameError> {
        // The keys of a send are single letters.
        if let [b'"', b'a'..=b'z', b'"', b':', ..] = self.header[self.at..] {
            self.at += 4;
            return Ok(Span::new(self.at - 3, self.at - 2));
        }
        self.require(b'"', "a key")?;
        let key = self.rest_of_string()?;
        self.require(b':', "a colon").map(|()| key)
    }

    /// A key that is guessed needs no search for its end, and the next step need not wait for one.
    #[inline(always)]
    fn head_key(&mut self) -> Result<Span, FrameError> {
        let rest = &self.header[self.at..];
        let guess = |key: &[u8]| rest.starts_with(key).then_some(key.len());
        let len = match rest.get(1) {
            Some(b'c') => guess(br#""code":"#),
            Some(b'e') => guess(br#""extFields":"#),
            Some(b'f') => guess(br#""flag":"#),
            Some(b'l') => guess(br#""language":"#),
            Some(b'o') => guess(br#""opaque":"#),
            Some(b's') => guess(br#""serializeTypeCurrentRPC":"#),
            Some(b'v') => guess(br#""version":"#),
            _ => None,
        };
        let Some(len) = len else { return self.key() };
        self.at += len;
        Ok(Span::new(self.at - len + 1, self.at - 2))
    }

    /// False means that the object has ended.
    #[inline(always)]
    fn next_member(&mut self) -> Result<bool, FrameError> {
        if self.eat(b',') {
            Ok(true)
        } else {
            self.require(b'}', "a comma or a closing brace").map(|()| false)
        }
    }

    #[inline(always)]
    fn fields(&mut self) -> Result<(), FrameError> {
        if self.peek() == Some(b'n') {
            return self.scalar().map(drop);
        }
        let mut has_more = self.open_object()?;
        while has_more {
            let key = self.key()?;
            if let Some(value) = self.scalar()? {
                self.parsed.push(key, value)?;
            }
            has_more = self.next_member()?;
        }
        Ok(())
    }

    /// A string, or the text of a number or boolean, which the C++ client sends bare. `None` is null.
    #[inline(always)]
    fn scalar(&mut self) -> Result<Option<Span>, FrameError> {
        if self.eat(b'"') {
            return self.rest_of_string().map(Some);
        }
        let start = self.at;
        while let Some(b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'-' | b'+' | b'.') =
            self.header.get(self.at)
        {
            self.at += 1;
        }
        match &self.header[start..self.at] {
            b"" => Err(self.expected("a value")),
            b"null" => Ok(None),
            _ => Ok(Some(Span::new(start, self.at))),
        }
    }

    #[inline(always)]
    fn integer(&mut self) -> Result<i32, FrameError> {
        let span = self.scalar()?.unwrap_or_default();
        parse_integer(self.parsed.text(self.header, span)).ok_or_else(|| self.expected("a 32-bit integer"))
    }

    #[inline(always)]
    fn skip_value(&mut self, nesting_left: usize) -> Result<(), FrameError> {
        match self.peek() {
            Some(b'{' | b'[') if nesting_left == 0 => Err(self.expected("less nesting")),
            Some(b'{' | b'[') => self.aside(|parser| parser.skip_container(nesting_left - 1)),
            _ => self.scalar().map(drop),
        }
    }

    #[cold]
    fn skip_container(&mut self, nesting_left: usize) -> Result<(), FrameError> {
        if self.eat(b'[') {
            while !self.eat(b']') {
                self.skip_value(nesting_left)?;
                self.eat(b',');
            }
            return Ok(());
        }
        let mut has_more = self.open_object()?;
        while has_more {
            self.key()?;
            self.skip_value(nesting_left)?;
            has_more = self.next_member()?;
        }
        Ok(())
    }

    /// Moves past the next quote or backslash, and says whether it was the closing quote.
    #[inline(always)]
    fn plain_run(&mut self) -> Result<bool, FrameError> {
        let len = scan::quote_or_backslash(&self.header[self.at..]);
        self.at += 1 + len.ok_or_else(|| self.expected("a closing quote"))?;
        Ok(self.header[self.at - 1] == b'"')
    }

    #[inline(always)]
    fn rest_of_string(&mut self) -> Result<Span, FrameError> {
        let start = self.at;
        // Half of a send's values are one digit.
        if let [b'0'..=b'9', b'"', ..] = self.header[start..] {
            self.at += 2;
            return Ok(Span::new(start, start + 1));
        }
        if self.plain_run()? {
            Ok(Span::new(start, self.at - 1))
        } else {
            self.aside(|parser| parser.rest_with_escapes(start))
        }
    }

    #[inline(never)]
    fn rest_with_escapes(&mut self, mut run_start: usize) -> Result<Span, FrameError> {
        let start = self.header.len() + self.parsed.unescaped.len();
        let mut closed = false;
        loop {
            append_short(&mut self.parsed.unescaped, &self.header[run_start..], self.at - 1 - run_start);
            if closed {
                return Ok(Span::new(start, self.header.len() + self.parsed.unescaped.len()));
            }
            match self.escape()? {
                ascii @ '\0'..='\x7f' => self.parsed.unescaped.push(ascii as u8),
                other => self.parsed.unescaped.extend_from_slice(other.encode_utf8(&mut [0; 4]).as_bytes()),
            }
            run_start = self.at;
            closed = self.plain_run()?;
        }
    }

    #[inline]
    fn escape(&mut self) -> Result<char, FrameError> {
        let (character, len) = match self.header[self.at..] {
            // The separators of message properties.
            [b'u', b'0', b'0', b'0', digit @ (b'1' | b'2'), ..] => (char::from(digit - b'0'), 5),
            [b'u', ..] => return self.unicode_escape(),
            [literal @ (b'"' | b'\\' | b'/'), ..] => (char::from(literal), 1),
            [b'b', ..] => ('\x08', 1),
            [b'f', ..] => ('\x0c', 1),
            [b'n', ..] => ('\n', 1),
            [b'r', ..] => ('\r', 1),
            [b't', ..] => ('\t', 1),
            _ => return Err(self.expected("an escape")),
        };
        self.at += len;
        Ok(character)
    }

    fn unicode_escape(&mut self) -> Result<char, FrameError> {
        // The backslash before `at` starts the first unit; a surrogate pair has a second.
        let unit = |index: usize| match self.header.get(self.at - 1 + 6 * index..)?.first_chunk::<6>()? {
            [b'\\', b'u', digits @ ..] => digits
                .iter()
                .try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16)),
            _ => None,
        };
        let decoded = char::decode_utf16((0..2).map_while(unit)).next();
        // Java encodes half a surrogate pair as a question mark.
        let character = decoded.ok_or_else(|| self.expected("four hex digits"))?.unwrap_or('?');
        self.at += 6 * character.len_utf16() - 1;
        Ok(character)
    }
}

/// Appends the first `len` bytes of `source`. A copy of fixed length needs no call, so it takes too much.
#[inline(always)]
fn append_short(out: &mut Vec<u8>, source: &[u8], len: usize) {
    match source.first_chunk::<32>().filter(|chunk| len <= chunk.len()) {
        Some(chunk) => {
            out.extend_from_slice(chunk);
            out.truncate(out.len() - chunk.len() + len);
        }
        None => out.extend_from_slice(&source[..len]),
    }
}

#[inline]
pub(crate) fn encode(out: &mut Vec<u8>, head: Head, remark: &str, write_fields: impl FnOnce(&mut Vec<u8>)) {
    let mut digits = itoa::Buffer::new();
    out.extend_from_slice(br#"{"code":"#);
    out.extend_from_slice(digits.format(head.code).as_bytes());
    out.extend_from_slice(br#","extFields":{"#);
    write_fields(out);
    out.pop_if(|last| *last == b',');
    out.extend_from_slice(br#"},"flag":"#);
    out.extend_from_slice(digits.format(head.flag).as_bytes());
    out.extend_from_slice(br#","language":"JAVA","opaque":"#);
    out.extend_from_slice(digits.format(head.opaque).as_bytes());
    if !remark.is_empty() {
        out.extend_from_slice(br#","remark":""#);
        escape(out, remark.as_bytes());
        out.push(b'"');
    }
    out.extend_from_slice(br#","serializeTypeCurrentRPC":"JSON","version":"#);
    out.extend_from_slice(digits.format(head.version).as_bytes());
    out.push(b'}');
}

/// Values always go out as strings: the Go and C++ clients read nothing else.
#[inline(always)]
pub(crate) fn encode_field(out: &mut Vec<u8>, key: &str, write_value: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'"');
    out.extend_from_slice(key.as_bytes());
    out.extend_from_slice(br#"":""#);
    write_value(out);
    out.extend_from_slice(br#"","#);
}

#[inline(always)]
pub(crate) fn escape(out: &mut Vec<u8>, mut text: &[u8]) {
    while let Some(at) = scan::needs_escape(text) {
        out.extend_from_slice(&text[..at]);
        let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
        out.extend_from_slice(&[b'\\', b'u', b'0', b'0', hex(text[at] >> 4), hex(text[at] & 15)]);
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
}

//! The tokens of a selector.

use super::SqlError;

#[derive(Debug, Clone, PartialEq)]
pub enum Token<'a> {
    /// A keyword or a property's name.
    Word(&'a str),
    Symbol(&'static str),
    Integer(i64),
    Float(f64),
    Text(String),
    End,
}

/// Longest first.
const SYMBOLS: [&str; 11] = ["<>", "<=", ">=", "<", ">", "=", "(", ")", ",", "+", "-"];

/// Each token with its byte position. The last is [`Token::End`].
pub fn tokens(source: &str) -> Result<Vec<(usize, Token<'_>)>, SqlError> {
    let (mut tokens, mut rest) = (Vec::new(), source.trim_start());
    while let Some(first) = rest.chars().next() {
        let at = source.len() - rest.len();
        let run = |is_part: fn(char) -> bool| rest.find(|c| !is_part(c)).unwrap_or(rest.len());
        let (len, token) = if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol)) {
            (symbol.len(), Token::Symbol(symbol))
        } else if first == '\'' {
            text(rest).ok_or(SqlError::Expected { what: "a closing quote", at: source.len() })?
        } else if first.is_ascii_digit() || first == '.' {
            number(rest).ok_or(SqlError::Expected { what: "a number", at })?
        } else if first.is_alphabetic() || matches!(first, '_' | '$') {
            let len = run(|c| c.is_alphanumeric() || matches!(c, '_' | '$'));
            (len, Token::Word(&rest[..len]))
        } else {
            return Err(SqlError::Expected { what: "a name, a value or an operator", at });
        };
        tokens.push((at, token));
        rest = rest[len..].trim_start();
    }
    tokens.push((source.len(), Token::End));
    Ok(tokens)
}

/// Two quotes stand for one.
fn text(source: &str) -> Option<(usize, Token<'_>)> {
    let mut end = 0;
    while source[end..].starts_with('\'') {
        end += source[end + 1..].find('\'')? + 2;
    }
    Some((end, Token::Text(source[1..end - 1].replace("''", "'"))))
}

fn number(source: &str) -> Option<(usize, Token<'_>)> {
    let bytes = source.as_bytes();
    let is_part = |at: usize| match bytes[at] {
        b'+' | b'-' => bytes[at - 1].eq_ignore_ascii_case(&b'e'),
        byte => byte.is_ascii_alphanumeric() || byte == b'.',
    };
    let len = (1..bytes.len()).find(|&at| !is_part(at)).unwrap_or(bytes.len());
    let text = &source[..len];
    let token = if text.contains(['.', 'e', 'E']) {
        Token::Float(text.parse().ok().filter(|value: &f64| value.is_finite())?)
    } else {
        Token::Integer(text.strip_suffix(['l', 'L']).unwrap_or(text).parse().ok()?)
    };
    Some((len, token))
}

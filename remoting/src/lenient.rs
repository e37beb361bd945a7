//! Reading the bodies that Java's fastjson writes, in which a map's keys need not be strings.

use serde::de::DeserializeOwned;

pub fn from_slice<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(&quote_integer_keys(body))
}

fn quote_integer_keys(body: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(body.len());
    let (mut in_string, mut escaped) = (false, false);
    for &byte in body {
        if byte == b':' && !in_string && json.last().is_some_and(u8::is_ascii_digit) {
            let digits = json.iter().rev().take_while(|byte| byte.is_ascii_digit() || **byte == b'-').count();
            json.insert(json.len() - digits, b'"');
            json.push(b'"');
        }
        in_string ^= byte == b'"' && !escaped;
        escaped = in_string && byte == b'\\' && !escaped;
        json.push(byte);
    }
    json
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn integer_keys_are_quoted_and_strings_are_left_alone() {
        let value: Value = super::from_slice(br#"{0:"10.0.0.1:9",-12:"\"3:\\","n":{7:8}}"#).unwrap();
        assert_eq!(value, json!({"0": "10.0.0.1:9", "-12": "\"3:\\", "n": {"7": 8}}));
    }
}

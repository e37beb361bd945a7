//! Reading the bodies that Java's fastjson writes, in which a map's keys need not be strings.

use serde::de::DeserializeOwned;

/// A key that is an object is read as a string, which holds its JSON.
pub fn from_slice<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(&quote_keys(body))
}

fn quote_keys(body: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(body.len());
    let (mut in_string, mut escaped) = (false, false);
    // The objects that serve as keys are flat, so each starts at the last brace.
    let mut flat_object_at = None;
    for &byte in body {
        match (byte, json.last()) {
            _ if in_string => {}
            (b'{', _) => flat_object_at = Some(json.len()),
            (b':', Some(b'0'..=b'9')) => {
                let digits = json.iter().rev().take_while(|byte| matches!(byte, b'0'..=b'9' | b'-')).count();
                json.insert(json.len() - digits, b'"');
                json.push(b'"');
            }
            (b':', Some(b'}')) => {
                let key = json.split_off(flat_object_at.take().unwrap_or(json.len()));
                serde_json::to_writer(&mut json, &String::from_utf8_lossy(&key)).expect("a vector takes it");
            }
            _ => {}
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
    fn an_object_as_a_key_becomes_its_text() {
        let value: Value = super::from_slice(br#"{"t":{{"q":0,"n":"}:{"}:{"a":1},{"q":1}:2}}"#).unwrap();
        assert_eq!(value, json!({"t": {r#"{"q":0,"n":"}:{"}"#: {"a": 1}, r#"{"q":1}"#: 2}}));
    }

    #[test]
    fn integer_keys_are_quoted_and_strings_are_left_alone() {
        let value: Value = super::from_slice(br#"{0:"10.0.0.1:9",-12:"\"3:\\","n":{7:8}}"#).unwrap();
        assert_eq!(value, json!({"0": "10.0.0.1:9", "-12": "\"3:\\", "n": {"7": 8}}));
    }
}

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::fields::{ShortKeys, parse_integer};
use crate::headers::{OfQueue, SendMessage};

fn json_frame(header: &[u8], body: &[u8]) -> Vec<u8> {
    let length = (4 + header.len() + body.len()) as u32;
    [&length.to_be_bytes(), &(header.len() as u32).to_be_bytes(), header, body].concat()
}

fn fields_of(header: &str) -> Result<BTreeMap<String, String>, FrameError> {
    let text = |bytes| str::from_utf8(bytes).unwrap().to_owned();
    let (frame, mut decoder) = (json_frame(header.as_bytes(), b""), Decoder::default());
    Ok(decoder.decode(&frame)?.raw_fields().map(|(key, value)| (text(key), text(value))).collect())
}

#[test]
fn the_cpp_dialect_has_bare_numbers_and_white_space() {
    let header = b" {\"code\" : 30, \"extFields\": {\"queueId\": 3, \"topic\": \"t\", \"x\": null},\n\
        \"language\":\"CPP\", \"opaque\":-9, \"flag\":2, \"remark\":null, \"new\":[1,{\"a\":[]}]}\n";
    let (frame, mut decoder) = (json_frame(header, b"body"), Decoder::default());
    let command = decoder.decode(&frame).unwrap();
    assert_eq!((command.head.code, command.head.opaque, command.head.is_oneway()), (30, -9, true));
    assert_eq!(command.fields(), Ok(OfQueue { topic: "t", queue_id: 3 }));
    assert_eq!(command.body, b"body");
}

#[test]
fn escapes_cover_surrogate_pairs_and_halves() {
    let fields = fields_of(r#"{"code":1,"extFields":{"\u006b":"\ud83d\ude00 \ud83d\u0041 \u4e2d\/\n"}}"#);
    assert_eq!(fields.unwrap()["k"], "😀 ?A 中/\n");
}

#[test]
fn malformed_json_is_refused() {
    let deep = format!(r#"{{"code":1,"x":{}}}"#, "[".repeat(100_000));
    let headers = [
        "",
        "{}",
        r#"{"code":"x"}"#,
        r#"{"code":4294967296}"#,
        r#"{"code":1"#,
        r#"{"code":1}x"#,
        r#"{"code":1,"remark":"\u12"}"#,
        r#"{"code":1,"remark":"\"#,
        r#"{"code":1,"extFields":{"a":{}}}"#,
        &deep,
    ];
    for header in headers {
        assert!(matches!(fields_of(header), Err(FrameError::Json { .. })), "{header:.40}");
    }
}

#[test]
fn limits_are_enforced() {
    assert_eq!(frame_len(&[0, 0, 0]), Ok(None));
    assert_eq!(frame_len(&[0, 0, 0, 3]), Err(FrameError::FrameSize(7)));
    assert_eq!(frame_len(&[0, 0xff, 0xff, 0xfc]), Ok(Some(MAX_FRAME_BYTES)));
    assert_eq!(frame_len(&[0, 0xff, 0xff, 0xfd]), Err(FrameError::FrameSize(MAX_FRAME_BYTES + 1)));
    let mut decoder = Decoder::default();
    assert_eq!(decoder.decode(&[0, 0, 0, 4, 0, 0, 0, 1]).unwrap_err(), FrameError::HeaderSize(1));
    assert_eq!(decoder.decode(&[0, 0, 0, 4, 2, 0, 0, 0]).unwrap_err(), FrameError::UnknownFormat(2));
    let many = format!(r#"{{"code":1,"extFields":{{{}"z":1}}}}"#, r#""a":1,"#.repeat(MAX_FIELDS));
    assert_eq!(fields_of(&many), Err(FrameError::TooManyFields));
}

#[test]
fn a_field_error_names_the_field() {
    let error = |header: &str| {
        Decoder::default()
            .decode(&json_frame(header.as_bytes(), b""))
            .unwrap()
            .fields::<OfQueue>()
            .unwrap_err()
    };
    assert_eq!(error(r#"{"code":1,"extFields":{"topic":"t"}}"#), FieldError::Missing("queueId"));
    assert_eq!(
        error(r#"{"code":1,"extFields":{"topic":"t","queueId":"1.5"}}"#).to_string(),
        "the header field queueId must be a 32-bit integer"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_send_round_trips_in_both_formats_and_spellings(
        topic in any::<String>(), properties in "[\\x00-\\x7f中😀]{1,80}", remark in any::<String>(),
        queue_id: i32, born_ms: i64, opaque: i32, binary: bool, short: bool,
    ) {
        let send = SendMessage {
            topic: &topic, properties: Some(properties.as_bytes()), queue_id, born_ms, batch: true,
            ..SendMessage::default()
        };
        let head = Head::request(if binary { Format::Binary } else { Format::Json }, 310, opaque);
        let (mut frame, mut decoder) = (Vec::new(), Decoder::default());
        if short {
            head.encode_header(&mut frame, &remark, &ShortKeys(send), 0);
        } else {
            head.encode_header(&mut frame, &remark, &send, 0);
        }
        prop_assert_eq!(first_frame(&frame), Ok(Some(&frame[..])));
        prop_assert!(binary || serde_json::from_slice::<serde_json::Value>(&frame[8..]).is_ok());
        let command = decoder.decode(&frame).unwrap();
        prop_assert_eq!((command.head, command.fields()), (head, Ok(send)));
        prop_assert_eq!(command.remark(), remark);
    }

    #[test]
    fn we_read_what_another_json_library_writes(
        fields in prop::collection::btree_map("(?s).{0,8}", "(?s).{0,40}", 0..10),
    ) {
        let header = serde_json::json!({"code": 1, "extFields": fields});
        prop_assert_eq!(fields_of(&format!("{header:#}")), Ok(fields));
    }

    #[test]
    fn a_damaged_frame_decodes_within_itself_or_fails(at: prop::sample::Index, byte: u8, binary: bool) {
        let send = SendMessage { topic: "t", properties: Some(b"a\x01b\x02"), ..SendMessage::default() };
        let mut frame = Vec::new();
        Head::request(if binary { Format::Binary } else { Format::Json }, 10, 1).encode(&mut frame, &send, b"x");
        *at.get_mut(&mut frame) = byte;
        if let Ok(command) = Decoder::default().decode(&frame) {
            let text_len: usize = command.raw_fields().map(|(key, value)| key.len() + value.len()).sum();
            prop_assert!(text_len + command.body.len() < frame.len());
        }
    }

    #[test]
    fn integers_parse_as_the_standard_library_has_them(text in "-?[0-9]{0,19}x?|-?922337203685477580[6-9]") {
        prop_assert_eq!(parse_integer::<i64>(text.as_bytes()), text.parse().ok());
        prop_assert_eq!(parse_integer::<i32>(text.as_bytes()), text.parse().ok());
    }
}

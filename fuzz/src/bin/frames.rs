//! Frames and both header formats. What decodes must encode, and decode to the same again.
#![no_main]

use hypergol_remoting::Decoder;
use hypergol_remoting::frame::first_frame;
use hypergol_remoting::headers::{PullMessage, SendMessage};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = first_frame(data);
    let Some((&format, header)) = data.split_first() else { return };
    let prefix = (4 + header.len() as u64) << 32 | u64::from(format & 1) << 24 | header.len() as u64;
    let (frame, mut decoder) = ([&prefix.to_be_bytes(), header].concat(), Decoder::default());
    let _ = decoder.decode(data);
    let Ok(command) = decoder.decode(&frame) else { return };
    let _ = (command.remark(), command.fields::<PullMessage>());
    if let Ok(send) = command.fields::<SendMessage>() {
        let mut again = Vec::new();
        command.head.encode(&mut again, &send, &[]);
        assert_eq!(Decoder::default().decode(&again).unwrap().fields(), Ok(send));
    }
});

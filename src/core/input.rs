//! Reading frames from a socket. Connections share their core's buffer, so an idle one holds none.

use std::io;
use std::net::TcpStream;

use bytes::{Bytes, BytesMut};
use hypergol_remoting::frame::frame_len;
use rustix::net::RecvFlags;

const ARENA_BYTES: usize = 512 << 10;
/// One read takes at most this, which bounds how long one connection holds the core.
const MAX_READ_BYTES: usize = 256 << 10;
const MIN_READ_BYTES: usize = 64 << 10;
/// An unfinished frame up to this size is copied back into the arena, to join the next read.
const SMALL_FRAME_BYTES: usize = 16 << 10;

/// Requests keep slices of it until their payloads have been copied into the log.
#[derive(Default)]
pub struct ReadArena(BytesMut);

/// The start of a frame that has not fully arrived.
#[derive(Default)]
pub struct Input {
    unfinished: BytesMut,
}

impl Input {
    /// Reads once. The bytes start at a frame, and what is left of them goes back to [`Self::keep`].
    /// `None` is the end of the stream.
    pub fn read(
        &mut self,
        socket: &TcpStream,
        ReadArena(arena): &mut ReadArena,
    ) -> io::Result<Option<Bytes>> {
        let have = self.unfinished.len();
        if let Ok(Some(len @ SMALL_FRAME_BYTES..)) = frame_len(&self.unfinished) {
            // Memory follows the bytes that have arrived, not the length that the peer claims.
            if have == self.unfinished.capacity() {
                let mut grown = BytesMut::with_capacity(len.min(SMALL_FRAME_BYTES.max(4 * have)));
                grown.extend_from_slice(&self.unfinished);
                self.unfinished = grown;
            }
            return Ok(match receive(socket, &mut self.unfinished, len - have)? {
                0 => None,
                count if have + count == len => Some(std::mem::take(&mut self.unfinished).freeze()),
                _ => Some(Bytes::new()),
            });
        }
        if arena.capacity() < MIN_READ_BYTES && !arena.try_reclaim(ARENA_BYTES) {
            *arena = BytesMut::with_capacity(ARENA_BYTES);
        }
        arena.extend_from_slice(&self.unfinished);
        let count = receive(socket, arena, MAX_READ_BYTES).inspect_err(|_| arena.clear())?;
        self.unfinished = BytesMut::new();
        Ok(Some(arena.split().freeze()).filter(|_| count > 0))
    }

    pub fn keep(&mut self, unfinished: &[u8]) {
        self.unfinished.extend_from_slice(unfinished);
    }
}

/// Appends up to `limit` bytes within the buffer's capacity.
fn receive(socket: &TcpStream, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
    let spare = buffer.spare_capacity_mut();
    let len = spare.len().min(limit);
    let ((filled, _), _) = rustix::net::recv(socket, &mut spare[..len], RecvFlags::empty())?;
    let count = filled.len();
    // SAFETY: `recv` has initialised the first `count` bytes of the spare capacity.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

//! Bounds-checked reading of big-endian fields.

/// The input ended inside a field, or a length was negative.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the field at byte {at} runs past the end")]
pub struct Truncated {
    pub at: usize,
}

#[derive(Debug, Clone)]
pub struct Reader<'a> {
    input: &'a [u8],
    at: usize,
}

macro_rules! integers {
    ($($name:ident)*) => {$(
        #[inline]
        pub fn $name(&mut self) -> Result<$name, Truncated> {
            self.array().map($name::from_be_bytes)
        }
    )*};
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(input: &'a [u8]) -> Self {
        Self { input, at: 0 }
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.at
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.at == self.input.len()
    }

    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Truncated> {
        let bytes = self.input[self.at..].get(..len).ok_or(Truncated { at: self.at })?;
        self.at += len;
        Ok(bytes)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Truncated> {
        Ok(self.bytes(N)?.try_into().expect("`bytes` returns the length asked for"))
    }

    /// Bytes that follow their 16-bit length.
    #[inline]
    pub fn bytes16(&mut self) -> Result<&'a [u8], Truncated> {
        let len = self.u16()?;
        self.bytes(len.into())
    }

    /// Bytes that follow their 32-bit length.
    #[inline]
    pub fn bytes32(&mut self) -> Result<&'a [u8], Truncated> {
        let len = self.u32()?;
        self.bytes(len as usize)
    }

    /// Decodes items that lie back to back until the input ends. An error is the last item.
    #[inline]
    pub fn items<T, E>(
        mut self,
        mut decode: impl FnMut(&mut Self) -> Result<T, E>,
    ) -> impl Iterator<Item = Result<T, E>> {
        std::iter::from_fn(move || {
            (!self.is_empty()).then(|| decode(&mut self).inspect_err(|_| self.at = self.input.len()))
        })
    }

    integers!(u8 u16 u32 u64 i32 i64);
}

use std::io;

/// Why a log cannot be opened or kept running.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{file} has format version {found}, and this release reads up to {supported}; upgrade hypergol")]
    NewerFormat { file: String, found: u32, supported: u32 },
    #[error("{file} is damaged: {what}. See hypergol store verify")]
    Damaged { file: String, what: String },
}

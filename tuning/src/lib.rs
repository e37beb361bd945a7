//! The host: its cores, scheduler, page cache and disk.

mod cores;
mod courtesy;
mod disk;
pub mod page_cache;

pub use self::cores::CoreList;
pub use self::courtesy::Courtesy;
pub use self::disk::DiskSpeed;

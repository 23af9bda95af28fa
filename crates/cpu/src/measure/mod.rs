//! Where a pass's time goes, and the most that the host could do.

pub mod limits;
pub mod profile;

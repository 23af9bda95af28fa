//! Schemas against llguidance itself.

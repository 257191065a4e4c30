//! What a daemon notes in the run directory about the devices it has changed, for the next one to find.

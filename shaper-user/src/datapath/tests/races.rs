//! Two CPUs at each word that they share.

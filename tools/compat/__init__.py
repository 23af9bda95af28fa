"""Records what a release offers, and checks that a later build still offers it. See docs/compatibility.md."""

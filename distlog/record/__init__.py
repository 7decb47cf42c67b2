"""The data that flows from the ranks to the disk, its stored form, and its reader. No torch."""

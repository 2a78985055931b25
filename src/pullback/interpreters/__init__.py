"""The traces behind the transforms. They work on flat lists of arrays, never on pytrees."""

"""Back ends run rows through a model. They know no decoding method."""

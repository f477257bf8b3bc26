"""What hubquant stores and returns: the manifest, receipts and reports."""

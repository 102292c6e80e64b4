"""What tasks on images and on recordings share: columns of files, by path or by content."""

mod policy; fn main(){}
